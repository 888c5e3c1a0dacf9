"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forerun.outputs import RequestOutput
from forerun.server.streams import Dispatcher

_SECONDS = [step * scale / 1000 for scale in (1, 10, 100, 1000, 10**4, 10**5) for step in (1, 2, 5)]


class Metrics:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineGauges(dispatcher))
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"forerun_{name}", meaning, labels, registry=registry)

        def latency(name: str, meaning: str) -> Histogram:
            full_name = f"forerun_{name}_seconds"
            return Histogram(full_name, meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("http_requests", "Requests answered.", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens of finished prompts.")
        self._cached = counter("cached_tokens", "Prompt tokens taken from the prefix cache.")
        self._finished = counter("finished_choices", "Choices finished.", "reason")
        self._preemptions = counter("preemptions", "Times that a choice gave up its pages.")
        self._drafted = counter("drafted_tokens", "Draft tokens verified.", "drafter")
        self._accepted = counter("accepted_tokens", "Draft tokens kept.", "drafter")
        self._queue = latency("queue", "From submission to the first pass.")
        self._first_token = latency("time_to_first_token", "From submission to the first token.")
        self._per_token = latency("time_per_output_token", "A request's mean time between tokens.")
        self._total = latency("request", "From submission to the last token.")

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_result(self, result: RequestOutput) -> None:
        own = result.metrics
        self._prompt.inc(len(result.prompt_token_ids))
        self._cached.inc(own.cached_tokens)
        self._preemptions.inc(own.preemptions)
        for output in result.outputs:
            self._finished.labels(output.finish_reason).inc()
        for drafter, counts in own.by_drafter.items():
            self._drafted.labels(drafter).inc(counts.drafted)
            self._accepted.labels(drafter).inc(counts.accepted)
        self._queue.observe(own.queue_time)
        self._first_token.observe(own.time_to_first_token)
        self._total.observe(own.total_time)
        if (longest := max(len(output.token_ids) for output in result.outputs)) > 1:
            self._per_token.observe(own.decode_time / (longest - 1))


class _EngineGauges(Collector):
    """Read when they are scraped, so that a step pays nothing for them."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        now = self._dispatcher.gauges()
        yield GaugeMetricFamily("forerun_engines", "Engines that take requests.", now.engines)
        yield GaugeMetricFamily("forerun_running", "Choices in the batch.", now.running)
        yield GaugeMetricFamily("forerun_waiting", "Choices in the queue.", now.waiting)
        yield GaugeMetricFamily("forerun_pages", "Pages in the KV cache.", now.pages_total)
        yield GaugeMetricFamily("forerun_pages_held", "Pages in use.", now.pages_held)
        yield GaugeMetricFamily("forerun_pages_cached", "Pages kept for reuse.", now.pages_cached)
        yield CounterMetricFamily("forerun_steps", "Steps of the engine.", now.steps)
        yield CounterMetricFamily("forerun_generated_tokens", "Tokens generated.", now.generated)
