import pytest

from rlds_builders.storage.lru_cache import LruCache


def test_lru_cache_put_evicts_least_recently_used_entry():
    cache = LruCache(2)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.get("a") == 1
    cache.put("c", 3)
    cache.put("c", 4)
    assert [cache.get(key) for key in "abc"] == [1, None, 4]


def test_get_or_load_evicts_by_cost_before_it_loads():
    cache, cached_keys_per_load = LruCache(10, get_cost=lambda key: key), []

    def load_value(key):
        cached_keys_per_load.append([cached_key for cached_key in range(20) if cached_key in cache])
        return str(key)

    assert [cache.get_or_load(key, load_value) for key in (3, 4, 3, 5, 15, 15, 1)] == [
        "3",
        "4",
        "3",
        "5",
        "15",
        "15",
        "1",
    ]
    assert cached_keys_per_load == [[], [3], [3], [], []]


def test_get_or_load_does_not_count_a_failed_load():
    cache = LruCache(10, get_cost=lambda key: key)
    with pytest.raises(KeyError):
        cache.get_or_load(9, {}.__getitem__)
    cache.put(4, "a")
    cache.put(6, "b")
    assert (cache.get(4), cache.get(6)) == ("a", "b")
