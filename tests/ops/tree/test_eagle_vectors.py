"""TensorRT-LLM's and SGLang's cases, put into the terms of our ops."""

import pytest
import torch
from shared_files import eagle_vectors
from trees import mover, padded, paths_from_root

import mtp_ops
from mtp_ops import DraftTree
from mtp_ops.spec_decode.proposers.tree_shapes import StaticShape


@pytest.fixture
def move(device):
    return mover(device)


def used(paths):
    return [[node for node in path if node >= 0] for path in paths if path[0] == 0]


def leaves(parents):
    return sorted(path for node, path in paths_from_root(parents).items() if node not in parents)


def test_choices(move):
    for given, expected in eagle_vectors("choices_to_tree"):
        tree = DraftTree.from_choices(given["choices"])
        depths, mask = mtp_ops.tree_mask(move([tree.parents]))
        assert depths[0].tolist() == tree.depths == expected["depths"]
        assert (mask[0].tolist(), tree.paths) == (expected["packed_mask"], expected["paths"])
        assert expected["level_top_k"] == [
            1 + max(choice[-1] for choice in tree.choices if len(choice) == depth + 1)
            for depth in range(tree.max_depth)
        ]


def test_first_draft_pass(move):
    for given, expected in eagle_vectors("ctx_inputs"):
        drafts = given["draft_lens"]
        lengths = [d + 1 if d else n for d, n in zip(drafts, given["context_lengths"], strict=True)]
        nodes = [own[i] for own, i in zip(given["paths"], given["accepted_path_ids"], strict=True)]
        ids, hidden_rows, positions, last_rows = mtp_ops.draft_inputs(
            move(given["input_ids"]),
            move(lengths),
            move(given["sequence_lengths"]) - move(lengths),
            move(given["accepted_tokens"]),
            move(nodes),
            move(given["accepted_lens"]),
            num_contexts=drafts.count(0),
            next_chunk_tokens=move(given["chunked_context_next_tokens"]),
        )
        rows = len(expected["output_ids"])
        assert ids.tolist() == padded(expected["output_ids"], len(ids))
        assert hidden_rows[:rows].tolist() == expected["hidden_states_indices"][:rows]
        assert positions[:rows].tolist() == expected["position_ids"]
        assert (last_rows + 1).tolist() == expected["last_token_indices"][: len(drafts)]
        assert (positions[last_rows] + 1).tolist() == expected["sequence_lengths"]


def test_later_draft_passes(move):
    for given, expected in eagle_vectors("gen_inputs"):
        ids, offsets, masks = [], [], []
        for paths, tokens in zip(given["paths"], given["draft_tokens"], strict=True):
            level, parents = given["level"], DraftTree.from_paths(paths).parents
            chosen = sorted({n for p in used(paths) if len(p) > level + 1 for n in p[: level + 1]})
            renumbered = [-1, *(chosen.index(parents[node]) for node in chosen[1:])]
            depths, mask = mtp_ops.tree_mask(move([renumbered]))
            ids += [tokens[node - 1] for node in chosen[1:]]
            offsets.append((depths[0, 1:] - 1).tolist())
            masks += (mask[0, 1:] >> 1).tolist()  # upstream leaves the root out
        assert (ids, masks) == (expected["output_ids"], expected["packed_mask"])
        assert offsets == expected["position_offsets"]


def test_static_trees(device):
    for given, expected in eagle_vectors("static_tree_topk"):
        logits = torch.tensor(given["logits"], dtype=getattr(torch, given["logits_dtype"]))
        rows = iter(logits.to(device)[: given["num_valid_logits"]])
        for b, paths in enumerate(given["paths"]):
            levels = []

            def expand(frontier, k, levels=levels, level=given["level"], rows=rows):
                size = 1 if frontier is None else frontier.tokens.shape[1]
                own = [next(rows) for _ in range(size)] if len(levels) == level else None
                levels.append(size)
                blank = torch.zeros(size, k, device=device)
                return mtp_ops.topk_logprobs((torch.stack(own) if own else blank)[None], k)

            blocks = StaticShape(DraftTree.from_paths(paths), device).draft(expand, 1).tokens
            new = [token for block in blocks[given["level"] :][:1] for token in block[0].tolist()]
            tokens = given["draft_tokens"][b][: given["draft_lens"][b]] + new
            assert tokens == expected["draft_tokens"][b][: expected["draft_lens"][b]]
        assert next(rows, None) is None


def test_dynamic_trees(move):
    for given, expected in eagle_vectors("dynamic_tree_step"):
        level, k, requests = given["level"], given["top_k"], len(given["paths"])
        logits = move(given["logits"]).float().unflatten(0, (requests, -1))
        scores = move(given["frontier_scores"] if level else [[0]] * requests).float()
        pool = [move(given[f"pool_{name}"]) for name in ("tokens", "parents", "scores")]
        pool = pool[0].long(), pool[1].long(), pool[2].float()
        best = mtp_ops.topk_logprobs(logits, k)
        grown = mtp_ops.tree_grow(*best, move(given["frontier_ids"]), scores, level, pool=pool)
        if level + 1 == given["num_levels"]:
            roots, size = move([0] * requests), given["max_draft_tokens"] + 1
            tokens, parents = mtp_ops.tree_prune(roots, *grown.pool, size)
            tokens, parents = tokens[:, 1:].tolist(), parents.tolist()
        else:
            results = {"frontier_ids": grown.ids, "frontier_scores": grown.scores}
            results |= {f"pool_{name}": each for name, each in grown.pool._asdict().items()}
            for name in results.keys() & expected.keys():
                torch.testing.assert_close(results[name], move(expected[name]), rtol=0, atol=1e-4)
            tokens, parents = [], []
            for b, paths in enumerate(given["paths"]):
                rows = grown.parent_rows[b] + ((level - 1) * k + 1 if level else 0)
                tokens.append(given["draft_tokens"][b] + grown.tokens[b].tolist())
                parents.append([*DraftTree.from_paths(paths).parents, *rows.tolist()])
        assert tokens == expected["draft_tokens"]
        assert list(map(leaves, parents)) == list(map(used, expected["paths"]))


@pytest.mark.parametrize("op", ["accept_greedy", "accept_typical"])
def test_acceptance(move, op):
    for given, expected in eagle_vectors(op):
        sizes = [drafts + 1 for drafts in given["draft_lens"]]
        for b, logits in enumerate(move(given["logits"]).float().split(sizes)):
            paths, settings = given["paths"][b], [0.0]
            if op == "accept_typical":
                names = ("temperature", "posterior_alpha", "posterior_threshold")
                settings = [move(given[name][b : b + 1]) for name in names]
                settings.append(move([given["uniforms"][b][: sizes[b]]]))
            results = mtp_ops.tree_accept(
                mtp_ops.sample_targets(logits[None], *settings),
                move([[0, *given["draft_tokens"][b]][: sizes[b]]]),
                move([DraftTree.from_paths(paths).parents[: sizes[b]]]),
                max_depth=len(paths[0]) - 1,
            )
            count = expected["num_accepted_tokens"][b]
            assert results.counts.tolist() == [count]
            assert results.tokens[0].tolist() == padded(
                expected["accepted_tokens"][b], len(paths[0])
            )
            assert (
                results.nodes[0, :count].tolist() == paths[expected["accepted_path_ids"][b]][:count]
            )


def test_sglangs_walk(move):
    for given, expected in eagle_vectors("sglang_verify_tree_greedy"):
        parents = [[-1] * len(row) for row in given["candidates"]]
        for own, firsts, siblings in zip(
            parents, given["first_child"], given["next_sibling"], strict=True
        ):
            for node, child in enumerate(firsts):
                while child >= 0:
                    own[child], child = node, siblings[child]
        targets = mtp_ops.sample_targets(move(given["target_logits"]).float(), 0.0)
        tokens, nodes, counts = mtp_ops.tree_accept(
            targets, move(given["candidates"]), move(parents), max_depth=given["max_path_len"] - 1
        )
        rows = move(given["retrieve_index"]).gather(1, nodes.clamp(min=0)).where(nodes >= 0, -1)
        assert rows.tolist() == expected["accept_index"]
        assert (counts - 1).tolist() == expected["num_accepted_drafts"]
        assert torch.equal(tokens[rows >= 0], move(expected["predicts"])[rows[rows >= 0]])
