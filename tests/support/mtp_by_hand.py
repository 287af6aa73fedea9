"""An MTP module's drafts, computed from a checkpoint's raw tensors with no model library."""

import math

import torch
import torch.nn.functional as F
from releases import is_hybrid, mtp_names, text_of, trunk_prefix


class Module:
    def __init__(self, config, tensors):
        text, self.names = text_of(config), mtp_names(config)
        self.config, self.is_hybrid = text | text.get("rope_parameters", {}), is_hybrid(config)
        self.embedding = tensors[f"{trunk_prefix(config)}embed_tokens.weight"]
        self.head = tensors.get("lm_head.weight", self.embedding)
        self.own = {
            name.removeprefix(self.names.prefix).removeprefix(self.names.layer): tensor
            for name, tensor in tensors.items()
        }

    def drafts(self, text, states, count):
        """`states` `[len(text) - 1, H]` are the model's, after its final norm."""
        ids = list(text[1:])
        for _ in range(count):
            newest = self.forward(torch.tensor(ids), states)[-1:]
            ids.append(int((newest @ self.head.T).argmax()))
            states = torch.cat([states, newest])
        return ids[-count:]

    def forward(self, ids, states):
        names = self.names
        halves = [self.norm(names.enorm, self.embedding[ids]), self.norm(names.hnorm, states)]
        if self.config["model_type"] == "mimo":
            halves.reverse()
        x = self.linear(names.projection, torch.cat(halves, 1))
        x = x + self.attention(self.norm("input_layernorm", x))
        x = x + self.mlp(self.norm("post_attention_layernorm", x))
        return self.norm(names.norm, x)

    def linear(self, name, x):
        return F.linear(x, self.own[f"{name}.weight"], self.own.get(f"{name}.bias"))

    def norm(self, name, x, eps=None):
        mean_square = x.square().mean(-1, keepdim=True) + (eps or self.config["rms_norm_eps"])
        weight = self.own[f"{name}.weight"]
        return x / mean_square.sqrt() * (1 + weight if self.is_hybrid else weight)

    def rotate(self, x):
        """`[T, heads, D]`, where dimension i turns with dimension i + D / 2."""
        half = x.shape[2] // 2
        angles = torch.arange(len(x))[:, None, None] * self.speeds(half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], 2)

    def rotate_pairs(self, x):
        return self.rotate(torch.cat([x[..., ::2], x[..., 1::2]], 2))

    def speeds(self, pairs):
        """YaRN slows the pairs that turn seldom within the original context."""
        theta, yarn = self.config["rope_theta"], self.config.get("rope_scaling")
        speeds = theta ** (-torch.arange(pairs) / pairs)
        if not yarn:
            return speeds
        most_turns = yarn["original_max_position_embeddings"] / (2 * math.pi)
        fast, slow = (
            pairs * math.log(most_turns / yarn[turns], theta)
            for turns in ("beta_fast", "beta_slow")
        )
        ramp = (torch.arange(pairs) - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))
        return speeds.lerp(speeds / yarn["factor"], ramp.clamp(0, 1))

    def attention(self, x):
        q, k, v = self.latent_heads(x) if "kv_lora_rank" in self.config else self.grouped_heads(x)
        scores = torch.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5
        if yarn := self.config.get("rope_scaling"):
            scores = scores * (1 + 0.1 * yarn["mscale_all_dim"] * math.log(yarn["factor"])) ** 2
        mask = torch.full(scores.shape[1:], -torch.inf).triu(1)
        if "index_topk" in self.config:
            ranks = (self.index_scores(x) + mask).argsort(1, descending=True).argsort(1)
            mask = mask.masked_fill(ranks >= self.config["index_topk"], -torch.inf)
        mixed = torch.einsum("hts,shd->thd", (scores + mask).softmax(2), v)
        if self.is_hybrid:
            mixed = mixed * self.queries_and_gates(x)[1].sigmoid()
        return self.linear("self_attn.o_proj", mixed.flatten(1))

    def index_scores(self, x):
        """`[T, T]`, up to a positive factor."""
        size, turning = self.config["index_head_dim"], self.config["qk_rope_head_dim"]
        rotate = self.rotate_pairs if self.config.get("indexer_rope_interleave") else self.rotate
        q = self.linear("self_attn.indexer.wq_b", self.query_latents(x)).view(len(x), -1, size)
        affine = (self.own[f"self_attn.indexer.k_norm.{part}"] for part in ("weight", "bias"))
        k = F.layer_norm(self.linear("self_attn.indexer.wk", x), [size], *affine, 1e-6)[:, None]
        q, k = (torch.cat([rotate(part[..., :turning]), part[..., turning:]], 2) for part in (q, k))
        weights = self.linear("self_attn.indexer.weights_proj", x)
        return torch.einsum("th,ths->ts", weights, (q @ k[:, 0].T).relu())

    def queries_and_gates(self, x):
        """Each head's rows are a query and then a gate."""
        both = self.linear("self_attn.q_proj", x)
        return both.view(len(x), self.config["num_attention_heads"], 2, -1).unbind(2)

    def grouped_heads(self, x):
        heads, results = self.config["num_attention_heads"], []
        size = self.own["self_attn.o_proj.weight"].shape[1] // heads
        turning = int(size * self.config.get("partial_rotary_factor", 1))
        for name in "qkv":
            part = self.linear(f"self_attn.{name}_proj", x).view(len(x), -1, size)
            if name == "q" and self.is_hybrid:
                part = self.queries_and_gates(x)[0]
            if f"self_attn.{name}_norm.weight" in self.own:
                part = self.norm(f"self_attn.{name}_norm", part)
            if name != "v":
                part = torch.cat([self.rotate(part[..., :turning]), part[..., turning:]], 2)
            results.append(part.repeat_interleave(heads // part.shape[1], 1))
        return results

    def query_latents(self, x):
        return self.norm("self_attn.q_a_layernorm", self.linear("self_attn.q_a_proj", x), 1e-6)

    def latent_heads(self, x):
        heads, plain = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        q = self.linear("self_attn.q_b_proj", self.query_latents(x)).view(len(x), heads, -1)
        both = self.linear("self_attn.kv_a_proj_with_mqa", x)
        latent, shared = both.tensor_split([self.config["kv_lora_rank"]], 1)
        latent = self.norm("self_attn.kv_a_layernorm", latent, 1e-6)
        kv = self.linear("self_attn.kv_b_proj", latent).view(len(x), heads, -1)
        q = torch.cat([q[..., :plain], self.rotate_pairs(q[..., plain:])], 2)
        shared = self.rotate_pairs(shared[:, None]).expand(-1, heads, -1)
        k = torch.cat([kv[..., :plain], shared], 2)
        return q, k, kv[..., plain:]

    def gated(self, name, x):
        inner = F.silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", inner)

    def expert(self, index, x):
        if "mlp.experts.gate_up_proj" not in self.own:
            return self.gated(f"mlp.experts.{index}", x)
        gate, up = F.linear(x, self.own["mlp.experts.gate_up_proj"][index]).chunk(2, 1)
        return F.linear(F.silu(gate) * up, self.own["mlp.experts.down_proj"][index])

    def mlp(self, x):
        if "mlp.gate.weight" not in self.own:
            return self.gated("mlp", x)
        logits, bias = self.linear("mlp.gate", x), self.own.get("mlp.gate.e_score_correction_bias")
        scores = logits.softmax(1) if bias is None else logits.sigmoid()
        chosen = (scores if bias is None else scores + bias).topk(
            self.config["num_experts_per_tok"]
        )
        shares = torch.zeros_like(scores).scatter(1, chosen.indices, 1) * scores
        shares *= self.config.get("routed_scaling_factor", 1) / shares.sum(1, keepdim=True)
        routed = sum(share[:, None] * self.expert(index, x) for index, share in enumerate(shares.T))
        if self.is_hybrid:
            share = self.linear("mlp.shared_expert_gate", x).sigmoid()
            return routed + share * self.gated("mlp.shared_expert", x)
        return routed if bias is None else routed + self.gated("mlp.shared_experts", x)
