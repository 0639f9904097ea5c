import threading

from polyak.engine.threads import in_parallel


def test_results_keep_their_order_and_the_caller_takes_the_last_item():
    for count in range(1, 6):
        items, threads = zip(*in_parallel(lambda k: (k, threading.get_ident()), range(count)), strict=True)
        assert items == tuple(range(count))
        assert threads[-1] == threading.get_ident()
