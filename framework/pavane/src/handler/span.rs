//! The tracing span of one attempt of a handler.

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanRef, Status, TraceContextExt};
use pavane_protocol::Phase;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::call::Call;
use super::failure::Failure;
use crate::model::trace;

/// Opens the span of one attempt. What the call emits then descends from that span.
pub(crate) fn enter(service: &str, call: &mut Call) -> Span {
    let span = tracing::info_span!(
        parent: None,
        "handle",
        otel.kind = "consumer",
        service,
        handler = %call.handler,
        phase = %call.phase,
        saga = call.origin.saga.as_ref().map(|saga| tracing::field::debug(&saga.id)),
        attempt = call.attempt,
    );
    if span.is_disabled() || span.set_parent(trace::context(&call.origin.trace)).is_err() {
        return span;
    }

    let context = span.context();
    let exported = context.span();
    if exported.is_recording() {
        describe(&exported, service, call);
    }
    trace::write_parent(&context, &mut call.origin.trace);
    span
}

/// Gives the span the name and attributes of OpenTelemetry's conventions for messaging.
fn describe(span: &SpanRef<'_>, service: &str, call: &Call) {
    span.update_name(match call.phase {
        Phase::Forward => format!("process {}", call.handler),
        phase => format!("process {} {phase}", call.handler),
    });
    span.set_attributes([
        KeyValue::new("messaging.system", "nats"),
        KeyValue::new("messaging.operation.name", "process"),
        KeyValue::new("messaging.operation.type", "process"),
        KeyValue::new("messaging.consumer.group.name", service.to_owned()),
    ]);
    if let Some(event) = call.origin.event {
        span.set_attribute(KeyValue::new("messaging.message.id", event.to_string()));
    }
    if let Some(saga) = &call.origin.saga {
        let id = saga.id.to_string();
        span.set_attribute(KeyValue::new("messaging.message.conversation_id", id));
    }
}

/// Marks the span as failed, if the attempt has.
pub(crate) fn leave(span: &Span, failure: Option<&Failure>) {
    if let Some(failure) = failure
        && !span.is_disabled()
    {
        span.set_attribute("error.type", "_OTHER");
        span.set_status(Status::error(failure.message.clone()));
    }
}
