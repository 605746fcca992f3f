"""Which config serves a cold call: first the lock's, then the store's, a search's or a guess."""

from tunekit.frontends.decorator import locked, stored, tuning
from tunekit.frontends.decorator.background import BACKGROUND
from tunekit.frontends.decorator.cold import Choice, ColdCall, several_ranks
from tunekit.frontends.decorator.deferring import DeferredSearch, defer
from tunekit.measure.processes import PROCESSES
from tunekit.runtime.switches import frozen, policy
from tunekit.store import winners


def known(cold: ColdCall, required: bool = True) -> Choice | None:
    """What takes no search. It is `required` of a frozen lock."""
    if cold.lone_config and not cold.options.reference:
        return Choice(cold.lone_config)
    if (choice := locked.find(cold, required)) or frozen():
        return choice
    return (found := stored.find(cold)) and stored.take(cold, found)


def choose(
    cold: ColdCall, unsupported_reason: str | None, may_defer: bool
) -> Choice | DeferredSearch:
    """`unsupported_reason` is why no search is possible now."""
    if cold.lone_config and not cold.options.reference:
        return Choice(cold.lone_config)
    if choice := locked.find(cold):
        return choice
    if cold.context.capturing():
        unsupported_reason = unsupported_reason or "a CUDA graph is being captured"
    on_miss = policy()
    searches = on_miss in ("tune", "defer")
    can_search = searches and not unsupported_reason
    waits = on_miss == "tune" or not may_defer or cold.lone_config

    found = stored.find(cold)
    if found and not (can_search and waits and stored.is_hint(cold, found)):
        return stored.take(cold, found)
    if can_search:
        return _search_once(cold) if waits else defer(cold)
    if cold.lone_config:
        return Choice(cold.lone_config, final=not searches)
    if on_miss == "error":
        stored.require(cold)
    why = str(unsupported_reason) if searches else f"TUNEKIT_ON_MISS={on_miss}"
    return tuning.untuned(cold, *tuning.guess(cold), why)._replace(final=not searches)


def _search_once(cold: ColdCall) -> Choice:
    """Of the threads and processes that share a store, the first searches and the rest wait."""
    context = cold.context
    # A collective that is still under way may need a rank that would wait for this search.
    context.synchronize()
    if several_ranks() and context.supports_ipc and cold.options.isolate is not False:
        # It starts while another rank searches, since the next search may fall to this one.
        PROCESSES.start_worker()
    BACKGROUND.interrupt()
    with PROCESSES.searching(), winners.locked(cold.address.path):
        found = stored.find(cold)
        if found and (not stored.is_hint(cold, found) or tuning.confirm(cold, found)):
            return stored.take(cold, found)
        return tuning.conclude(cold, tuning.run_search(cold))
