//! Starts NATS with the configuration files that the project ships.

use std::path::Path;

use pavane_dev::{Nats, free_port};

use crate::source;

const CLUSTER_SIZE: usize = 3;

pub fn start_single(folder: &Path) -> Nats {
    let server = configured(&folder.join("nats"), "nats/single.conf");
    server.started().unwrap()
}

/// Starts three nodes, which are named `node-0` to `node-2`.
pub fn start_cluster(folder: &Path) -> Vec<Nats> {
    let routes: Vec<String> = (0..CLUSTER_SIZE)
        .map(|_| format!("127.0.0.1:{}", free_port().unwrap()))
        .collect();

    let mut nodes = Vec::new();
    for (index, own_route) in routes.iter().enumerate() {
        // With `--no_advertise`, clients keep to the addresses that they were given, which may be
        // those of proxies.
        let mut node = configured(&folder.join(format!("nats-{index}")), "nats/cluster.conf")
            .with(["--no_advertise"])
            .with_variable("NATS_NAME", format!("node-{index}"))
            .with_variable("NATS_HOST", "127.0.0.1")
            .with_variable("NATS_CLUSTER_LISTEN", format!("\"{own_route}\""));
        for (peer, route) in routes.iter().enumerate() {
            let variable = format!("NATS_ROUTE_{}", peer + 1);
            node = node.with_variable(&variable, format!("\"nats://{route}\""));
        }
        nodes.push(node.started().unwrap());
    }
    nodes
}

fn configured(data: &Path, file: &str) -> Nats {
    let file = source(file).display().to_string();
    Nats::new(data, free_port().unwrap()).with(["-c".into(), file])
}
