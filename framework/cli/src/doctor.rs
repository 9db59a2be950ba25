//! `pavane doctor`.

use anyhow::Result;
use pavane::Config;

use crate::output::{Output, table};
use crate::{check, stream};

const SLOW_OUTBOX_SECONDS: f64 = 30.0;
const LARGE_LAG: u64 = 10_000;

pub async fn run(config: &Config, output: Output) -> Result<()> {
    let operator = stream::connect(config).await?;
    let (extent, manifests) = (
        operator.extent().await?,
        stream::manifests(&operator).await?,
    );
    let mut problems = [
        check::unserved(&manifests),
        check::mismatched(&manifests, &manifests),
    ]
    .concat();
    let mut rows = Vec::new();
    for service in manifests.keys() {
        let vitals = match operator.vitals(service).await {
            Ok(Some(vitals)) => vitals,
            other => {
                problems.push(format!(
                    "{service}: {}",
                    other
                        .err()
                        .map_or("no replica is running".into(), |error| error.to_string())
                ));
                continue;
            }
        };
        let (lag, outbox, parked) = (vitals.lag.unwrap_or(0), vitals.outbox_age, vitals.parked);
        let found = [
            (
                !vitals.ready,
                "its store is still being compared with the stream".into(),
            ),
            (
                parked > 0,
                format!("{parked} parked: see `pavane parked list --service {service}`"),
            ),
            (
                outbox > SLOW_OUTBOX_SECONDS,
                format!("a commit has waited {outbox:.0} s to be published: see its log"),
            ),
            (lag > LARGE_LAG, format!("it is {lag} events behind")),
        ];
        problems.extend(
            found
                .into_iter()
                .filter(|&(is_found, _)| is_found)
                .map(|(_, problem)| format!("{service}: {problem}")),
        );
        for (replica, cause) in &vitals.stalls {
            problems.push(format!("{service}: on {replica}, {cause}"));
        }
        rows.push([
            service.to_string(),
            vitals.replicas.len().to_string(),
            lag.to_string(),
            format!("{outbox:.1}s"),
            parked.to_string(),
        ]);
    }
    let stream = format!(
        "NATS at {} holds {} events of the namespace {}.\n\n",
        config.nats.servers(),
        extent.messages,
        config.namespace
    );
    output.problems(
        &problems,
        &(stream + &table(["service", "replicas", "lag", "outbox age", "parked"], rows) + "\n"),
    )
}
