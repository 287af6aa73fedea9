"""The scheduler and the block pool, with a few lines of Python in place of a model."""

import collections

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mtp_ops.cache.block_pool import BlockPool
from mtp_ops.engine import scheduler
from mtp_ops.engine.allocator import total_cost
from mtp_ops.engine.plan import SchedulerConfig
from mtp_ops.engine.request import Request
from mtp_ops.engine.scheduler import Scheduler
from mtp_ops.runtime.sizes import ceil_div

BLOCK, DRAFTS, STOP, LONGEST = 4, 2, 0, 30


def config_of(
    batch=4, chunk=64, lookahead=1, caching=True, snapshots=None, margin=0, windows=(), part=None
):
    sizes, reuse = (BLOCK, DRAFTS + 1, 2 * DRAFTS + 1), (caching, None, snapshots, margin)
    return SchedulerConfig(batch, chunk, *sizes, lookahead, *reuse, windows, part)


def next_token(text, weights):
    return hash((*text, weights)) % 11


class Device:
    """An entry holds all that it was computed from, so a stale or overwritten one shows."""

    def __init__(self, config):
        self.entries, self.texts, self.lookahead, self.weights = {}, {}, config.lookahead_tokens, 0
        self.is_recurrent, self.states, self.snapshots = (
            config.max_snapshots is not None,
            {},
            {0: []},
        )
        self.page_tables = {window: {} for window in config.windows}

    def resize(self, sizes):
        most = dict(zip([None, *self.page_tables], sizes, strict=True))
        self.entries = {key: v for key, v in self.entries.items() if key[1] <= most[key[0]]}

    def places(self, sequence, position):
        """Yields the window and the entry of the full layers, and then of the sliding ones."""
        block, offset = sequence.blocks[position // BLOCK], position % BLOCK
        yield None, block, offset
        for window, table in self.page_tables.items():
            yield window, table.get(block, 0), offset

    def run_recurrent_layers(self, chunks):
        for chunk in chunks:
            if chunk.is_first:
                self.states[chunk.sequence.slot] = self.snapshots[chunk.sequence.first_snapshot]
        for sequence, start, end, snapshot in chunks:
            tokens = [(token, self.weights) for token in sequence.request.tokens[:end]]
            assert self.states[sequence.slot] == tokens[:start]
            self.states[sequence.slot] = tokens
            if snapshot:
                self.snapshots[snapshot] = tokens

    def write(self, sequence, position, value):
        if position // BLOCK < len(sequence.blocks):
            self.entries |= dict.fromkeys(self.places(sequence, position), value)

    def store(self, sequence, text, start, end):
        """Like a drafter's, an entry is written again once the tokens after it are known."""
        for position in range(max(start - self.lookahead, sequence.shared_tokens), end):
            seen = tuple(text[: min(position + self.lookahead, end) + 1])
            self.write(sequence, position, (seen, self.weights))

    def check(self, sequence, text, start, end):
        """Checks what a pass reads whose first token is at `start`."""
        for position in range(end):
            for window, page, offset in self.places(sequence, position):
                if window is None or start - self.lookahead - position <= window:
                    seen, weights = self.entries[window, page, offset]
                    needed = min(position + self.lookahead, end) + 1
                    assert page
                    assert seen == tuple(text[: max(needed, len(seen))])
                    assert weights == self.weights

    def run(self, plan):
        outputs = {}
        for window, changes in plan.page_changes.items():
            self.page_tables[window] |= changes
        if self.is_recurrent:
            self.run_recurrent_layers(plan.chunks)
        for chunk in plan.chunks:
            sequence, start, end, _ = chunk
            assert start < end
            text = list(sequence.request.tokens)
            if chunk.is_last and not sequence.resumes:
                text.append(next_token(text, self.weights))
                outputs[sequence] = text[-1:]
            self.texts[sequence.slot] = text
            self.store(sequence, text, start, end)
            self.check(sequence, text, start, end)
        for sequence in plan.decodes:
            text = self.texts[sequence.slot]
            length = len(text) - 1
            is_wanted = len(text) < sequence.request.max_length
            if is_wanted:
                self.check(sequence, text, length, length)
                assert len(sequence.blocks) * BLOCK >= length + 2 * DRAFTS + 1
                assert all(page for _, page, _ in self.places(sequence, length + 2 * DRAFTS))
            for position in range(length, length + 2 * DRAFTS + 1):
                self.write(sequence, position, "a rejected draft")
            for _ in range(1 + hash(tuple(text)) % (DRAFTS + 1)):
                text.append(next_token(text, self.weights))
            self.store(sequence, text, length, len(text) - 1)
            outputs[sequence] = text[length + 1 :]
        return outputs


class Driver:
    def __init__(self, config, limit, kept=0):
        self.scheduler = Scheduler(config, BlockPool(limit, kept))
        self.device, self.in_flight = Device(config), collections.deque()
        self.calls, self.plans = [], []

    def add(self, *prompts, count=6, stops=()):
        call = len(self.calls)
        self.calls.append([Request(list(p), count, frozenset(stops), None, call) for p in prompts])
        self.scheduler.add(self.calls[-1])
        return self.calls[-1]

    def queue(self):
        plan = self.scheduler.plan()
        self.plans.append(plan)
        if plan.has_work:
            self.device.resize(self.scheduler.allocator.sizes())
            self.in_flight.append((plan, self.device.run(plan)))
        return plan

    def read(self):
        plan, outputs = self.in_flight.popleft()
        running = filter(self.scheduler.is_running, outputs)
        self.scheduler.update(plan, {s: s.request.wanted_of(outputs[s]) for s in running})

    def drain(self):
        while self.queue().has_work or self.in_flight:
            self.read()
            assert len(self.plans) < 5000


PREFIXES = [(), (1,) * 9, (1,) * 8 + (2,) * 8]
prompts = st.builds(
    lambda prefix, rest: [*prefix, *rest],
    st.sampled_from(PREFIXES),
    st.lists(st.integers(1, 2), min_size=1, max_size=4),
)


class Schedules(RuleBasedStateMachine):
    @initialize(
        config=st.builds(
            config_of,
            st.integers(1, 5),
            st.integers(1, 24),
            st.integers(0, 3),
            st.booleans(),
            st.sampled_from([None, None, 1, 9]),
            st.sampled_from([0, 3]),
            st.sampled_from([(), (), (1,), (6,), (9, 2)]),
            st.sampled_from([None, None, 5]),
        ),
        spare=st.sampled_from([0, 1, 4, 100]),
        kept=st.sampled_from([0, 100]),
        block_cost=st.sampled_from([None, 0, 1, 5]),
    )
    def start(self, config, spare, kept, block_cost):
        self.driver = Driver(config, config.blocks_for(LONGEST) + spare, kept)
        self.scheduler, self.expected = self.driver.scheduler, {}
        self.costs, self.limit = [1, *[0] * len(config.windows)], self.scheduler.allocator.limit
        if config.windows and block_cost is not None:
            self.costs = [block_cost, *[3] * len(config.windows)]
            alone = total_cost(config.most_held(config.blocks_for(LONGEST)), self.costs)
            self.limit = ceil_div(alone, sum(self.costs)) + spare
            self.scheduler.allocator.set_limit(self.limit, self.costs)

    @rule(
        batch=st.lists(prompts, min_size=1, max_size=4),
        count=st.integers(0, 10),
        stops=st.booleans(),
    )
    def arrive(self, batch, count, stops):
        weights = self.driver.device.weights
        for request in self.driver.add(*batch, count=count, stops=[STOP] * stops):
            text = list(request.tokens)
            for _ in range(count):
                text.append(next_token(text, weights))
                if stops and text[-1] == STOP:
                    break
            self.expected[request] = text

    @precondition(
        lambda self: any(len(r.tokens) <= LONGEST - 4 and r.finished for r in self.expected)
    )
    @rule(data=st.data())
    def next_turn(self, data):
        ended = [r for r in self.expected if r.finished and len(r.tokens) <= LONGEST - 4]
        self.arrive([[*data.draw(st.sampled_from(ended)).tokens, 1]], 3, False)

    @rule(iterations=st.integers(1, 6), ahead=st.booleans())
    def run(self, iterations, ahead):
        for _ in range(iterations):
            while len(self.driver.in_flight) < 1 + ahead and self.driver.queue().has_work:
                pass
            if self.driver.in_flight:
                self.driver.read()

    @precondition(lambda self: self.driver.calls)
    @rule(data=st.data())
    def cancel(self, data):
        """As for a dropped stream, and for a call that has failed."""
        call = data.draw(st.integers(0, len(self.driver.calls) - 1))
        self.scheduler.cancel(call)
        for request in self.driver.calls[call]:
            self.expected.pop(request, None)

    @rule()
    def change_the_weights(self):
        self.finish()
        self.driver.device.weights += 1
        self.scheduler.forget_prefixes()

    @invariant()
    def each_block_has_one_place(self):
        pool, running = self.scheduler.pool, self.scheduler.running.values()
        held = collections.Counter(block for sequence in running for block in sequence.blocks)
        assert held == pool._holders
        assert sorted([*held, *pool._cached, *pool._free]) == list(range(1, pool.size + 1))
        assert all(block in pool.index for block, holders in held.items() if holders > 1)
        assert not any(block in pool.index for block in pool._free)
        sizes = self.scheduler.allocator.sizes()
        assert total_cost(sizes, self.costs) <= self.limit * sum(self.costs)
        assert max(sizes) == pool.size

    @invariant()
    def each_page_has_one_place(self):
        pool, allocator = self.scheduler.pool, self.scheduler.allocator
        for pages in allocator.windows.values() if self.scheduler.config.windows else ():
            assert sorted([*pages._pages.values(), *pages._free]) == list(range(1, pages.size + 1))
            assert sorted([*pages._holders, *pages._kept, *pages._spare]) == sorted(pages._pages)
            assert pages._holders <= pool._holders
            assert not pages._pages.keys() & set(pool._free)

    @invariant()
    def plans_keep_their_limits(self):
        config = self.scheduler.config
        assert len(self.scheduler.running) <= config.max_batch_size
        for plan in self.driver.plans:
            assert sum(end - start for _, start, end, _ in plan.chunks) <= config.max_prefill_tokens
            assert not plan.too_long
        self.driver.plans.clear()

    def finish(self):
        self.driver.drain()
        assert {request: request.tokens for request in self.expected} == self.expected
        assert not self.scheduler.prefixes.snapshots.held
        assert not (self.scheduler.pool.held or self.scheduler.running or self.scheduler.waiting)

    def teardown(self):
        if hasattr(self, "driver"):
            self.finish()


def test_any_schedule_gives_each_request_its_own_text_and_leaks_no_block():
    examples = 10 * settings.default.max_examples
    run_state_machine_as_test(Schedules, settings=settings(max_examples=examples))


def test_the_youngest_request_is_preempted_and_goes_on_with_its_text():
    driver = Driver(config_of(caching=False), limit=10)
    old, young = driver.add([1, 2, 3], [4, 5, 6], count=25)
    driver.drain()
    resumed = [c.sequence.request for p in driver.plans for c in p.chunks if c.sequence.resumes]
    assert set(resumed) == {young}
    for request in (old, young):
        assert request.tokens[3:] == [next_token(request.tokens[:n], 0) for n in range(3, 28)]


def test_a_request_that_outgrows_the_pool_is_named():
    driver = Driver(config_of(), limit=5)
    [request] = driver.add([1, 2, 3], count=100)
    driver.drain()
    assert driver.plans[-1].too_long == [request]
    assert 12 < len(request.tokens) <= 20


@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_equal_prompts_are_prefilled_once(lookahead):
    driver = Driver(config_of(lookahead=lookahead), limit=100)
    requests = driver.add(*[list(range(1, 20))] * 4)
    driver.drain()
    assert [request.cached_prompt_tokens for request in requests] == [0, 16, 16, 16]
    assert (
        sum(end - start for plan in driver.plans for _, start, end, _ in plan.chunks) == 19 + 3 * 3
    )
    assert driver.scheduler.pool.size == 4 + 4 * 3
    assert len(next(plan.decodes for plan in driver.plans if plan.decodes)) == 4


def test_with_recurrent_state_a_shared_prefix_is_computed_twice_and_a_turn_once():
    driver, system = Driver(config_of(snapshots=8), limit=100), list(range(1, 14))
    requests = driver.add(*([*system, token, 1, 1, 1, 1] for token in range(4)))
    driver.drain()
    assert [request.cached_prompt_tokens for request in requests] == [0, 0, 12, 12]
    [turn] = driver.add([*requests[3].tokens, 5])
    driver.drain()
    assert turn.cached_prompt_tokens == 16


def test_a_block_is_not_shared_before_the_drafter_has_finished_it():
    driver = Driver(config_of(chunk=8, lookahead=3), limit=100)
    [request] = driver.add([1] * 30)
    driver.queue()
    driver.read()
    assert (
        len(driver.scheduler.pool.index.match(config_of(lookahead=3).keys_of(request.tokens))) == 1
    )


def test_a_long_prompt_goes_in_chunks_while_others_step():
    driver = Driver(config_of(chunk=8), limit=100)
    driver.add([1], count=30)
    driver.queue()
    driver.add([2] * 30)
    plans = [driver.queue() for _ in range(4)]
    assert [(p.chunks[0].end, len(p.decodes)) for p in plans] == [(8, 1), (16, 1), (24, 1), (30, 1)]


def test_a_nearly_full_batch_is_refilled_several_requests_at_a_time():
    driver = Driver(config_of(batch=32, caching=False), limit=1000)
    requests = [Request([1], 2 + 3 * index) for index in range(40)]
    driver.scheduler.add(requests)
    driver.drain()
    assert [len(plan.chunks) for plan in driver.plans if plan.chunks] == [32, 2, 2, 2, 2]


def test_a_later_call_does_not_wait_for_a_large_one():
    driver = Driver(config_of(batch=2), limit=100)
    large = driver.add(*[[token] for token in range(50)])
    driver.queue()
    [late] = driver.add([7, 7])
    while not late.finished:
        driver.queue()
        driver.read()
    assert sum(request.finished for request in large) <= 4


def test_the_prefix_that_was_used_last_is_kept():
    driver = Driver(config_of(), limit=11, kept=100)
    first, second, third = ([token] * 13 for token in (1, 2, 3))
    for prompt in (first, second, first, third, [4] * 13):
        driver.add(prompt, count=1)
        driver.drain()
    index, keys = driver.scheduler.pool.index, config_of().keys_of
    assert [len(index.match(keys(prompt))) for prompt in (first, second, third)] == [3, 0, 3]


def windowed(window, limit=1000, costs=(1, 1), kept=100, **settings):
    driver = Driver(config_of(windows=(window,), **settings), limit, kept)
    driver.scheduler.allocator.set_limit(limit, costs)
    return driver


def work_of(driver):
    return [([c[1:] for c in plan.chunks], len(plan.decodes)) for plan in driver.plans]


@pytest.mark.parametrize("limit", [24, 1000])
def test_requests_within_their_window_run_as_without_one(limit):
    plain, sliding = Driver(config_of(batch=8), limit, 100), windowed(64, limit, (1, 9), batch=8)
    for turn in range(6):
        for driver in (plain, sliding):
            driver.add(*([token + turn // 2] * (9 + turn) for token in range(8)), count=20)
            driver.drain()
        assert sliding.scheduler.allocator.sizes() == [plain.scheduler.pool.size] * 2
    assert work_of(sliding) == work_of(plain)


@pytest.mark.parametrize(("prompt", "count"), [(1, 0), (0, 1)])
def test_pages_do_not_grow_with_the_text(prompt, count):
    def sizes_after(tokens):
        driver = windowed(8, chunk=16)
        driver.add([1] * (1 + prompt * tokens), count=2 + count * tokens)
        driver.device.check = lambda *_: None  # It takes cubic time.
        driver.drain()
        return driver.scheduler.allocator.sizes()

    (_, short), (blocks, long) = sizes_after(400), sizes_after(1600)
    assert short == long < 80
    assert blocks > 400


def test_long_prompts_share_a_prefill_so_that_each_holds_few_pages():
    driver = windowed(8, chunk=24, part=8)
    driver.add([1] * 40, [2] * 40)
    assert [chunk.end for chunk in driver.queue().chunks] == [8, 8]


def test_memory_goes_to_the_pool_that_a_batch_needs():
    driver = windowed(8, limit=40, batch=8, chunk=16, caching=False)
    for _ in range(2):
        [long] = driver.add([1] * 250, count=3)  # In all layers, only 160 tokens would fit.
        driver.drain()
        assert long.finished
        driver.plans.clear()
        driver.add(*([token] for token in range(8)), count=9)
        driver.drain()
        assert max(len(plan.decodes) for plan in driver.plans) == 8


def test_replies_that_outgrow_their_window_take_the_pages_memory(monkeypatch):
    monkeypatch.setattr(scheduler, "_STEPS_BETWEEN_DIVISIONS", 20)
    driver = windowed(8, limit=60, costs=(1, 9), batch=16, chunk=16, caching=False)
    requests = driver.add(*([token] for token in range(16)), count=200)
    most = 0  # In all layers, the limit holds only one such text.
    while driver.queue().has_work or driver.in_flight:
        most = max(most, sum(len(s.request.tokens) > 150 for s in driver.plans[-1].decodes))
        driver.read()
    assert all(request.finished for request in requests)
    assert most >= 3


def test_short_requests_get_the_memory_back_from_a_long_one():
    driver = windowed(8, limit=40, batch=8, chunk=16, caching=False)
    driver.add([1] * 250, *([token] for token in range(40)), count=9)
    driver.drain()
    assert max(len(plan.decodes) for plan in driver.plans) == 8


def test_under_a_window_a_next_turn_reuses_the_reply_or_the_prompt():
    driver = windowed(6, chunk=8)
    [first] = driver.add(list(range(1, 62)), count=300)
    driver.drain()
    turns = driver.add([*first.tokens, 5], [*first.tokens[:61], 99, 99])
    driver.drain()
    assert [turn.cached_prompt_tokens for turn in turns] == [356, 60]


def test_a_shared_prefix_that_has_lost_its_pages_is_computed_once_more():
    driver, cached = windowed(6, chunk=8), []
    for token in range(4):
        [request] = driver.add([*range(1, 42), *[50 + token] * 400], count=1)
        driver.device.check = lambda *_: None
        driver.drain()
        cached.append(request.cached_prompt_tokens)
    assert cached == [0, 0, 40, 40]


def test_of_many_requests_one_computes_such_a_prefix_again():
    driver = windowed(6, chunk=32, part=8)
    driver.device.check = lambda *_: None
    for tokens in ([50], range(51, 55)):
        requests = driver.add(*([*range(1, 42), *[token] * 400] for token in tokens), count=1)
        driver.drain()
    assert [request.cached_prompt_tokens for request in requests] == [0, 40, 40, 40]


def chat(driver, text, turns):
    """Returns the text after so many turns, each of which must reuse the one before."""
    driver.device.check = lambda *_: None
    for turn in range(turns):
        [request] = driver.add([*text, *[7] * 40], count=20)
        driver.drain()
        assert not turn or request.cached_prompt_tokens > len(text) - 8
        text = request.tokens
    return text


def test_pages_do_not_grow_with_a_chats_turns():
    driver = windowed(24, chunk=16, kept=1000)
    text = chat(driver, [], 6)
    _, early = driver.scheduler.allocator.sizes()
    chat(driver, text, 20)
    blocks, late = driver.scheduler.allocator.sizes()
    assert late == early < blocks / 4


def test_a_system_prompt_keeps_its_pages_while_chats_move_on():
    driver, system = windowed(6, chunk=8), list(range(1, 42))
    for token in (50, 51):
        chat(driver, [*system, *[token] * 400], 8)
    [request] = driver.add([*system, 52], count=1)
    driver.drain()
    assert request.cached_prompt_tokens == 40
