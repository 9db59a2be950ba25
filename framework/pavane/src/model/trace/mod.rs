//! Carries W3C trace context between spans and events. With no tracer installed, it is passed on
//! untouched.

mod baggage;

use opentelemetry::Context;
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use pavane_protocol::Trace;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// Lets OpenTelemetry's propagator read or write a [`Trace`].
struct Carrier<T>(T);

/// The names and values of the trace's headers, without the empty ones.
pub(crate) fn headers(trace: &Trace) -> impl Iterator<Item = (&'static str, &str)> {
    let all = [
        ("traceparent", trace.parent.as_str()),
        ("tracestate", trace.state.as_str()),
        ("baggage", trace.baggage.as_str()),
    ];
    all.into_iter().filter(|(_, value)| !value.is_empty())
}

impl Extractor for Carrier<&Trace> {
    fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = headers(self.0).find(|&(name, _)| name == key)?;
        Some(value)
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

/// The OpenTelemetry context that continues a trace.
pub(crate) fn context(trace: &Trace) -> Context {
    let propagator = TraceContextPropagator::new();
    let context = propagator.extract_with_context(&Context::new(), &Carrier(trace));
    baggage::attach(context, &trace.baggage)
}

/// Makes the context's span the parent in `trace`, if it has one. The baggage is left alone.
pub(crate) fn write_parent(context: &Context, trace: &mut Trace) {
    TraceContextPropagator::new().inject_context(context, &mut Carrier(trace));
}

/// The trace that the caller is in. A `tracing` span overrides OpenTelemetry's own current context.
pub(crate) fn current() -> Trace {
    let mut trace = Trace::default();
    write_parent_and_baggage(&Context::current(), &mut trace);

    let span = Span::current();
    if !span.is_disabled() {
        write_parent_and_baggage(&span.context(), &mut trace);
    }
    trace
}

fn write_parent_and_baggage(context: &Context, trace: &mut Trace) {
    write_parent(context, trace);
    let baggage = baggage::header(context);
    if !baggage.is_empty() {
        trace.baggage = baggage;
    }
}

/// Makes `span` a child of the trace in a request's headers, so that the sagas started within it
/// continue that trace.
///
/// `header` looks up `traceparent`, `tracestate` and `baggage`. It joins the values of a repeated
/// header with commas.
pub fn continue_trace<'a>(span: &Span, header: impl Fn(&str) -> Option<&'a str>) {
    let headers = ["traceparent", "tracestate", "baggage"]
        .into_iter()
        .filter_map(|name| Some((name, header(name)?)));
    // This fails only where no tracer is installed.
    let _ = span.set_parent(context(&Trace::from_headers(headers)));
}
