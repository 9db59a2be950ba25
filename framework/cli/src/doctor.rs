//! `pavane doctor`: looks for trouble in the services that have run.

use anyhow::Result;
use pavane::{Config, Vitals};

use crate::output::{Output, table};
use crate::{check, stream};

/// A commit that has waited for longer than this to be published is a problem.
const MAX_OUTBOX_SECONDS: f64 = 30.0;
/// A service that has more events than this to handle is a problem.
const MAX_LAG: u64 = 10_000;

pub async fn run(config: &Config, output: Output) -> Result<()> {
    let operator = stream::connect(config).await?;
    let extent = operator.extent().await?;
    let manifests = stream::manifests(&operator).await?;

    let mut problems = check::unserved(&manifests);
    problems.extend(check::mismatched(&manifests, &manifests));
    let mut rows = Vec::new();
    for service in manifests.keys() {
        let found = match operator.vitals(service).await {
            Ok(Some(vitals)) => {
                rows.push(row(service, &vitals));
                diagnose(service, &vitals)
            }
            Ok(None) => vec!["no replica is running".into()],
            Err(error) => vec![error.to_string()],
        };
        for problem in found {
            problems.push(format!("{service}: {problem}"));
        }
    }

    let report = format!(
        "NATS at {} holds {} events of the namespace {}.\n\n{}\n",
        config.nats.servers(),
        extent.messages,
        config.namespace,
        table(["service", "replicas", "lag", "outbox age", "parked"], rows)
    );
    output.problems(&problems, &report)
}

fn row(service: &str, vitals: &Vitals) -> [String; 5] {
    [
        service.into(),
        vitals.replicas.len().to_string(),
        vitals.lag.unwrap_or(0).to_string(),
        format!("{:.1}s", vitals.outbox_age),
        vitals.parked.to_string(),
    ]
}

/// The problems that a service's vitals show.
fn diagnose(service: &str, vitals: &Vitals) -> Vec<String> {
    let mut problems = Vec::new();
    if !vitals.ready {
        problems.push("its store is still being compared with the stream".into());
    }
    if vitals.parked > 0 {
        problems.push(format!(
            "{} parked: see `pavane parked list --service {service}`",
            vitals.parked
        ));
    }
    if vitals.outbox_age > MAX_OUTBOX_SECONDS {
        problems.push(format!(
            "a commit has waited {:.0} s to be published: see its log",
            vitals.outbox_age
        ));
    }
    if let Some(lag) = vitals.lag
        && lag > MAX_LAG
    {
        problems.push(format!("it is {lag} events behind"));
    }
    for (replica, cause) in &vitals.stalls {
        problems.push(format!("on {replica}, {cause}"));
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_and_outbox_age_are_problems_only_past_their_limits() {
        let mut vitals = Vitals::default();
        vitals.ready = true;
        vitals.lag = Some(10_000);
        vitals.outbox_age = 30.0;
        assert!(diagnose("desk", &vitals).is_empty());

        vitals.lag = Some(10_001);
        vitals.outbox_age = 31.0;
        let expected = [
            "a commit has waited 31 s to be published: see its log",
            "it is 10001 events behind",
        ];
        assert_eq!(diagnose("desk", &vitals), expected);
    }
}
