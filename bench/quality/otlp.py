"""Log records, spans and metric points in OTLP's JSON encoding. Each is a signal's name, a service and a record."""

from collections import defaultdict

_ENVELOPES = {
    "logs": ("resourceLogs", "scopeLogs", "logRecords"),
    "traces": ("resourceSpans", "scopeSpans", "spans"),
    "metrics": ("resourceMetrics", "scopeMetrics", "metrics"),
}
_ERROR, _SERVER, _CUMULATIVE = 2, 2, 2
_SEVERITIES = {"info": 9, "warning": 13, "error": 17}
_VALUE_TYPES = {str: "stringValue", int: "intValue", float: "doubleValue"}


def log_record(service, time, level, message, **attributes):
    record = {
        "timeUnixNano": _nanoseconds(time),
        "severityNumber": _SEVERITIES[level],
        "body": {"stringValue": message},
        "attributes": [
            {"key": name, "value": {_VALUE_TYPES[type(value)]: value}} for name, value in attributes.items()
        ],
    }
    return "logs", service, record


def span(service, start, trace_id, span_id, parent_id, milliseconds, failed, name="handle"):
    record = {
        "traceId": trace_id,
        "spanId": span_id,
        "parentSpanId": parent_id,
        "name": name,
        "kind": _SERVER,
        "startTimeUnixNano": _nanoseconds(start),
        "endTimeUnixNano": _nanoseconds(start, milliseconds),
        "status": {"code": _ERROR} if failed else {},
    }
    return "traces", service, record


def gauge(service, time, name, value):
    return "metrics", service, {"name": name, "gauge": {"dataPoints": [_point(time, asDouble=value)]}}


def counter(service, time, name, total):
    points = {"dataPoints": [_point(time, asDouble=total)], "aggregationTemporality": _CUMULATIVE}
    return "metrics", service, {"name": name, "sum": points | {"isMonotonic": True}}


def histogram(service, time, name, count, total):
    point = _point(time, count=count, sum=total, bucketCounts=[count], explicitBounds=[])
    points = {"dataPoints": [point], "aggregationTemporality": _CUMULATIVE}
    return "metrics", service, {"name": name, "histogram": points}


def requests(records):
    """The path and body of each export request that carries these records."""
    grouped = defaultdict(lambda: defaultdict(list))
    for signal, service, record in records:
        grouped[signal][service].append(record)
    for signal, services in grouped.items():
        resources, scopes, items = _ENVELOPES[signal]
        body = [
            {
                "resource": {"attributes": [{"key": "service.name", "value": {"stringValue": service}}]},
                scopes: [{items: own}],
            }
            for service, own in services.items()
        ]
        yield f"/v1/{signal}", {resources: body}


def _point(time, **values):
    return {"timeUnixNano": _nanoseconds(time), **values}


def _nanoseconds(time, milliseconds=0):
    return str(round(time.timestamp() * 1e6 + milliseconds * 1e3) * 1000)
