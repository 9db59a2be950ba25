//! Carries W3C trace context between spans and events. With no tracer installed, it is passed on untouched.

mod baggage;

use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use pavane_protocol::Trace;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{Call, Failure};

struct Carrier<T>(T);

pub(crate) fn headers(trace: &Trace) -> impl Iterator<Item = (&'static str, &str)> {
    let all = [
        ("traceparent", &trace.parent),
        ("tracestate", &trace.state),
        ("baggage", &trace.baggage),
    ];
    all.into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| (name, value.as_str()))
}

impl Extractor for Carrier<&Trace> {
    fn get(&self, key: &str) -> Option<&str> {
        headers(self.0)
            .find(|&(name, _)| name == key)
            .map(|(_, value)| value)
    }

    fn keys(&self) -> Vec<&str> {
        headers(self.0).map(|(name, _)| name).collect()
    }
}

impl Injector for Carrier<&mut Trace> {
    fn set(&mut self, key: &str, value: String) {
        match key {
            "traceparent" => self.0.parent = value,
            "tracestate" => self.0.state = value,
            _ => {}
        }
    }
}

pub(crate) fn context(trace: &Trace) -> opentelemetry::Context {
    let context = TraceContextPropagator::new()
        .extract_with_context(&opentelemetry::Context::new(), &Carrier(trace));
    baggage::attach(context, &trace.baggage)
}

/// The trace that the caller is in.
pub(crate) fn current() -> Trace {
    let (span, mut trace) = (Span::current(), Trace::default());
    let contexts = [
        Some(opentelemetry::Context::current()),
        (!span.is_disabled()).then(|| span.context()),
    ];
    for context in contexts.iter().flatten() {
        TraceContextPropagator::new().inject_context(context, &mut Carrier(&mut trace));
        let baggage = baggage::header(context);
        if !baggage.is_empty() {
            trace.baggage = baggage;
        }
    }
    trace
}

/// Makes `span` a child of the trace in a request's headers, so that the sagas started within it continue that trace.
///
/// `header` looks up `traceparent`, `tracestate` and `baggage`. It joins the values of a repeated header with commas.
pub fn continue_trace<'a>(span: &Span, header: impl Fn(&str) -> Option<&'a str>) {
    let headers = ["traceparent", "tracestate", "baggage"]
        .into_iter()
        .filter_map(|name| Some((name, header(name)?)));
    // It fails only where no tracer is installed.
    let _ = span.set_parent(context(&Trace::from_headers(headers)));
}

/// Opens the span of one attempt. What the call emits then descends from that span.
pub(crate) fn enter(service: &str, call: &mut Call) -> Span {
    let saga = call.origin.saga.as_ref();
    let span = tracing::info_span!(
        parent: None,
        "handle",
        otel.kind = "consumer",
        service,
        handler = %call.handler,
        phase = %call.phase,
        saga = saga.map(|saga| tracing::field::debug(&saga.id)),
        attempt = call.attempt,
    );
    if span.is_disabled() || span.set_parent(context(&call.origin.trace)).is_err() {
        return span;
    }
    let context = span.context();
    let otel = context.span();
    if otel.is_recording() {
        use opentelemetry::KeyValue;
        otel.update_name(match call.phase {
            pavane_protocol::Phase::Forward => format!("process {}", call.handler),
            phase => format!("process {} {phase}", call.handler),
        });
        let fixed = [
            ("messaging.system", "nats"),
            ("messaging.operation.name", "process"),
            ("messaging.operation.type", "process"),
        ];
        otel.set_attributes(fixed.map(|(key, value)| KeyValue::new(key, value)));
        otel.set_attribute(KeyValue::new(
            "messaging.consumer.group.name",
            service.to_owned(),
        ));
        otel.set_attributes(
            call.origin
                .event
                .map(|event| KeyValue::new("messaging.message.id", event.to_string())),
        );
        otel.set_attributes(
            saga.map(|saga| {
                KeyValue::new("messaging.message.conversation_id", saga.id.to_string())
            }),
        );
    }
    TraceContextPropagator::new().inject_context(&context, &mut Carrier(&mut call.origin.trace));
    span
}

pub(crate) fn leave(span: &Span, failure: Option<&Failure>) {
    if let Some(failure) = failure.filter(|_| !span.is_disabled()) {
        span.set_attribute("error.type", "_OTHER");
        span.set_status(Status::error(failure.message.clone()));
    }
}
