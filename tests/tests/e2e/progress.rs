//! A replica that makes no progress says why, and a leader that cannot publish gives way.

use std::process::Command;

use async_nats::jetstream::stream::DiscardPolicy;
use pavane::prelude::*;
use pavane_dev::{Proxy, apt_get, cache, once, run};
use pavane_tests::system::System;
use pavane_tests::wait_until;
use pavane_tests::{eventually, http, source};
use serde_json::json;

use crate::bank::{self, deposit};
use crate::support::{checkout, printed};

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_that_has_lost_only_nats_gives_way() -> Result<()> {
    let mut system = System::on_postgres();
    let direct = system.config();
    system.nats_proxies = vec![Proxy::start(system.nats[0].port()).unwrap()];
    let leader = bank::spawn(system.config()).await?;
    let other = bank::spawn(direct).await?;
    deposit(&other).await;
    let first = other.vitals().await?.leader;

    system.nats_proxies[0].black_hole();
    deposit(&other).await;
    assert_ne!(other.vitals().await?.leader, first);
    assert!(leader.health().ready);
    assert!(leader.health().problem.is_some());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stall_is_named_by_the_probe_the_gauge_the_doctor_and_the_tracker() -> Result<()> {
    let mut system = System::on_sqlite();
    system.add(["orders,tracker"]).await;
    let services = system.url("tracker", "/api/services");
    http::until(&services, |services| {
        services[0]["vitals"]["stalls"] == json!([])
    })
    .await;

    // A stream that is full refuses every further event.
    let broker = system.jetstream().await;
    let mut config = broker
        .get_stream("pavane-events")
        .await?
        .cached_info()
        .config
        .clone();
    config.discard = DiscardPolicy::New;
    config.max_messages = broker
        .get_stream("pavane-events")
        .await?
        .cached_info()
        .state
        .messages
        .try_into()?;
    broker.update_stream(&config).await?;
    http::put(
        &system.url("orders", "/orders/stuck"),
        checkout("someone", "NZ", "thing", 1),
    )
    .await;

    let cause = "maximum messages exceeded";
    wait_until("the probe names it", async || {
        let problems = system.problems().await;
        problems.iter().any(|problem| problem.contains(cause))
    })
    .await;
    http::until(&services, |services| {
        services[0]["vitals"]["stalls"].to_string().contains(cause)
    })
    .await;
    assert!(printed(system.pavane(&["doctor"]), 1).contains(cause));

    for page in ["/", "/services"] {
        assert!(
            http::get_text(&system.url("tracker", page))
                .await
                .is_some_and(|page| page.contains(cause)),
            "{page}"
        );
    }
    let is_raised = |line: &str| {
        line.starts_with("pavane_stalled{") && line.contains("orders") && line.ends_with(" 1")
    };
    let metrics = system.url("orders", "/metrics");
    eventually("the gauge is raised", async || {
        http::get_text(&metrics)
            .await
            .filter(|metrics| metrics.lines().any(is_raised))
    })
    .await;
    Ok(())
}

/// Debian's package is only unpacked, since installing it would start a server.
fn promtool() -> std::path::PathBuf {
    if let Ok(installed) = which::which("promtool") {
        return installed;
    }
    let unpack = |folder: &std::path::Path| {
        anyhow::ensure!(
            apt_get(&["ca-certificates"])?,
            "install Prometheus, and put `promtool` on PATH"
        );
        std::fs::create_dir_all(folder)?;
        let script = "apt-get download prometheus && dpkg-deb -x prometheus_*.deb .";
        run(
            "Fetching promtool",
            Command::new("sh").args(["-c", script]).current_dir(folder),
        )
    };
    once(&cache(), "prometheus", unpack)
        .unwrap()
        .join("usr/bin/promtool")
}

#[test]
fn the_alert_rules_pass_their_tests() {
    let output = Command::new(promtool())
        .args(["test", "rules"])
        .arg(source("deploy/alerts.test.yml"))
        .output();
    assert!(printed(output.unwrap(), 0).contains("SUCCESS"));
}
