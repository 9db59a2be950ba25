//! Says in words what each event of a saga means. The pages and the command show the same words.

use pavane::protocol::{
    ActionTaken, Cause, Envelope, Intervention, Notice, RawVerdict, Signal, TrackedSaga,
};

use crate::api::{EventDetail, SagaSummary, Tone};
use crate::fold::notice_in;

/// How much of a rejection's body is quoted. It is enough to tell the reason.
const QUOTED_CHARS: usize = 100;

type Wording = (Tone, String);

pub fn describe_event(track: &TrackedSaga, event: Envelope) -> EventDetail {
    let wording = match event.signal() {
        Ok(Some(signal)) => Some(describe_signal(track, signal)),
        _ => notice_in(&event).and_then(describe_notice),
    };
    let (tone, summary) =
        wording.unwrap_or_else(|| (Tone::Plain, format!("Emitted {}", event.payload.name)));
    EventDetail {
        id: event.id,
        name: event.payload.name,
        service: event.source,
        time: event.time,
        cause: event.cause,
        summary,
        tone,
        body: event.payload.body,
    }
}

fn describe_signal(track: &TrackedSaga, signal: Signal) -> Wording {
    let plan = &track.saga.plan;
    let name = |step| plan.step(step).name.as_str();
    let also_settles = signal.settled_verdict(plan).is_some();

    match signal {
        Signal::Succeeded { step, skipped, .. } => {
            if skipped {
                (Tone::Plain, format!("{} was skipped", name(step)))
            } else {
                (Tone::Good, format!("{} succeeded", name(step)))
            }
        }
        Signal::Rejected { step, cause, .. } => {
            (Tone::Bad, format!("{}: {}", name(step), rejection(&cause)))
        }
        Signal::Waiting { step, child, .. } => match child {
            Some((kind, _)) => (Tone::Plain, format!("{} started a {kind} saga", name(step))),
            None => (Tone::Plain, format!("{} is waiting", name(step))),
        },
        Signal::Cancel(cause) => (Tone::Bad, format!("An abort was {cause}")),
        Signal::CancelPivot(cause) => {
            (Tone::Bad, format!("The pivot was asked to reject: {cause}"))
        }
        Signal::Verdict { .. } if also_settles => (Tone::Good, "Committed, and settled".into()),
        Signal::Verdict { verdict, .. } => match verdict {
            RawVerdict::Commit => (Tone::Good, "Committed".into()),
            RawVerdict::Abort(cause) => (Tone::Undo, format!("Aborted: {cause}")),
        },
        Signal::Completed(step) if track.discarded.contains(step) => {
            let text = "was not completed: its completion was discarded";
            (Tone::Bad, format!("{} {text}", name(step)))
        }
        Signal::Completed(step) => (Tone::Good, format!("{} completed", name(step))),
        Signal::Compensated(step) if track.discarded.contains(step) => {
            let text = "was not undone: its compensation was discarded";
            (Tone::Bad, format!("{} {text}", name(step)))
        }
        Signal::Compensated(step) => (
            Tone::Undo,
            format!("{} has nothing left to undo", name(step)),
        ),
        Signal::Overdue(steps) => {
            let names: Vec<&str> = (steps & plan.all()).iter().map(name).collect();
            (
                Tone::Bad,
                format!("Overdue, waiting for {}", names.join(", ")),
            )
        }
        Signal::Settled(verdict) => describe_settling(track, &verdict),
    }
}

fn rejection(cause: &Cause) -> String {
    let Cause::Rejected(event) = cause else {
        return cause.to_string();
    };
    let body = String::from_utf8_lossy(&event.body.0);
    let quoted: String = body.chars().take(QUOTED_CHARS).collect();
    format!("rejected with {} {quoted}", event.name)
}

fn describe_settling(track: &TrackedSaga, verdict: &RawVerdict) -> Wording {
    if let Some(note) = SagaSummary::of(track).discard_note() {
        return (Tone::Bad, format!("Settled, but {note}"));
    }
    match verdict {
        RawVerdict::Commit => (Tone::Good, "Settled: every step is complete".into()),
        RawVerdict::Abort(_) => (Tone::Undo, "Settled: every step is undone".into()),
    }
}

/// `None` for a notice that has no words of its own.
fn describe_notice(notice: Notice) -> Option<Wording> {
    let wording = match notice {
        Notice::Failed(failure) => {
            let text = format!(
                "{} ({}) failed attempt {}: {}",
                failure.handler, failure.phase, failure.attempts, failure.error
            );
            (Tone::Bad, text)
        }
        Notice::Parked(failure) => {
            let text = format!(
                "{} ({}) was parked: {}",
                failure.handler, failure.phase, failure.error
            );
            (Tone::Bad, text)
        }
        Notice::Unparked(_) => (Tone::Plain, "Parked work was released".into()),
        Notice::Claimed {
            handler,
            holder,
            since,
        } => {
            let text = format!("{handler} has been running on {holder} since {since}");
            (Tone::Plain, text)
        }
        Notice::CommandAnswered {
            by,
            why,
            result,
            intervention,
            ..
        } => describe_answer(&format!("{by} ({why})"), result, intervention),
        _ => return None,
    };
    Some(wording)
}

/// Describes a service's answer to the command of `operator`, which is their name and reason.
fn describe_answer(
    operator: &str,
    result: Result<String, String>,
    intervention: Option<Intervention>,
) -> Wording {
    let done = match result {
        Ok(done) => done,
        Err(refusal) => {
            let text = format!("The command of {operator} was refused: {refusal}");
            return (Tone::Bad, text);
        }
    };
    let Some(intervention) = intervention else {
        return (Tone::Plain, format!("On the command of {operator}: {done}"));
    };

    let tone = match intervention.action {
        ActionTaken::Discarded => Tone::Bad,
        ActionTaken::Retried | ActionTaken::Resolved => Tone::Plain,
    };
    let handler = intervention.handler;
    let text = format!("On the command of {operator}: for {handler}, {done}");
    (tone, text)
}
