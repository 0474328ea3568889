"""The histogram without locks is scraped just as the library's is."""

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from relay.server.histogram import LoopHistogram


def test_histogram_gives_the_librarys_text():
    bounds, ours, theirs = (0.001, 0.25, 1, 10), CollectorRegistry(), CollectorRegistry()
    ours.register(lean := LoopHistogram("wait_seconds", "A wait.", bounds))
    usual = Histogram("wait_seconds", "A wait.", buckets=bounds, registry=theirs)
    for value in (0, 0.001, 0.002, 0.25, 1, 1, 3.5, 10, 11):
        lean.observe(value)
        usual.observe(value)
    expected = [line for line in generate_latest(theirs).splitlines() if b"_created" not in line]
    assert generate_latest(ours).splitlines() == expected
