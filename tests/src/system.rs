//! An example's services as separate processes, around real servers.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use pavane::Config;
use pavane::admin::Operator;
use pavane_dev::{Nats, Postgres, Process, Proxy, free_port};
use tempfile::TempDir;

use crate::{eventually, http, program, source};

pub const CHECKOUT: [&str; 4] = ["orders", "inventory", "payments", "shipping"];

pub struct Replica {
    /// The services that it runs, with commas.
    pub only: String,
    pub port: u16,
    pub tracker_port: u16,
    pub process: Option<Process>,
}

/// Fields are dropped in order, so the services stop before their servers.
pub struct System {
    pub replicas: Vec<Replica>,
    pub nats: Vec<Nats>,
    pub postgres: Option<Postgres>,
    /// If there are any, services reach the NATS nodes through these.
    pub nats_proxies: Vec<Proxy>,
    /// If given, services reach PostgreSQL by this URL.
    pub pooler_url: Option<String>,
    pub example: &'static str,
    pub deadline: &'static str,
    pub environment: Vec<(String, String)>,
    folder: TempDir,
}

pub fn cluster(folder: &Path) -> Vec<Nats> {
    let routes = [(); 3].map(|()| format!("127.0.0.1:{}", free_port().unwrap()));
    let node = |at: usize| {
        let node = Nats::new(&folder.join(format!("nats-{at}")), free_port().unwrap()).with([
            "-c".into(),
            source("nats/cluster.conf").display().to_string(),
        ]);
        // Clients then keep to the addresses that they were given, which may be those of proxies.
        let node = node.with(["--no_advertise"]);
        let node = node
            .with_variable("NATS_NAME", format!("node-{at}"))
            .with_variable("NATS_HOST", "127.0.0.1")
            .with_variable("NATS_CLUSTER_LISTEN", format!("\"{}\"", routes[at]));
        (1..).zip(&routes).fold(node, |node, (number, route)| {
            node.with_variable(
                &format!("NATS_ROUTE_{number}"),
                format!("\"nats://{route}\""),
            )
        })
    };
    (0..3).map(|at| node(at).started().unwrap()).collect()
}

pub fn copy(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    assert!(
        Command::new("cp")
            .arg("-R")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}

impl System {
    /// The servers, with no service yet. `nodes` is 1 or 3.
    pub fn new(nodes: usize, has_postgres: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let single = || {
            Nats::new(&folder.path().join("nats"), free_port().unwrap()).with([
                "-c".into(),
                source("nats/single.conf").display().to_string(),
            ])
        };
        let nats = if nodes == 1 {
            vec![single().started().unwrap()]
        } else {
            cluster(folder.path())
        };
        let postgres = has_postgres.then(|| Postgres::start().unwrap());
        Self {
            replicas: Vec::new(),
            nats,
            postgres,
            nats_proxies: Vec::new(),
            pooler_url: None,
            example: "shop",
            deadline: "10m",
            environment: Vec::new(),
            folder,
        }
    }

    pub fn folder(&self) -> PathBuf {
        self.folder.path().into()
    }

    pub fn nats_url(&self) -> String {
        Vec::from_iter(self.nats.iter().map(Nats::url)).join(",")
    }

    fn services_nats_url(&self) -> String {
        if self.nats_proxies.is_empty() {
            return self.nats_url();
        }
        Vec::from_iter(
            self.nats_proxies
                .iter()
                .map(|proxy| format!("nats://127.0.0.1:{}", proxy.port())),
        )
        .join(",")
    }

    fn database_url(&self) -> Option<String> {
        self.pooler_url
            .clone()
            .or(self.postgres.as_ref().map(Postgres::url))
    }

    pub fn config(&self) -> Config {
        let mut config = Config::default();
        (config.nats.url, config.data, config.database_url) =
            (self.services_nats_url(), self.folder(), self.database_url());
        config
    }

    pub async fn operator(&self) -> Operator {
        Operator::connect("test", &self.config()).await.unwrap()
    }

    /// Adds a replica without starting it, and returns its place.
    pub fn define(&mut self, only: &str) -> usize {
        let (port, tracker_port) = (free_port().unwrap(), free_port().unwrap());
        self.replicas.push(Replica {
            only: only.into(),
            port,
            tracker_port,
            process: None,
        });
        self.replicas.len() - 1
    }

    /// Starts a process for each entry, and waits until all are ready.
    pub async fn add(&mut self, processes: impl IntoIterator<Item = &str>) {
        for only in processes {
            let at = self.define(only);
            self.launch(at);
        }
        self.ready().await;
    }

    pub fn command(&self, only: &str, port: u16, tracker_port: u16) -> Command {
        let mut command = program(self.example);
        command.args([
            "--no-traffic",
            "--only",
            only,
            "--nats",
            &self.services_nats_url(),
            "--deadline",
            self.deadline,
        ]);
        command.args([
            "--http",
            &format!("127.0.0.1:{port}"),
            "--tracker",
            &format!("127.0.0.1:{tracker_port}"),
        ]);
        command.env("PAVANE_DATA", self.folder()).args(
            self.database_url()
                .into_iter()
                .flat_map(|url| ["--postgres".into(), url]),
        );
        command.envs(self.environment.clone());
        command
    }

    /// Starts a replica's process, after killing it if it runs.
    pub fn launch(&mut self, at: usize) {
        self.launch_with(at, None);
    }

    fn launch_with(&mut self, at: usize, resume: Option<&str>) {
        self.kill(at);
        let Replica {
            only,
            port,
            tracker_port,
            ..
        } = &self.replicas[at];
        let mut command = self.command(only, *port, *tracker_port);
        command.envs(resume.map(|codes| ("PAVANE_RESUME", codes)));
        let log = self.folder().join(format!("{at}.log"));
        self.replicas[at].process = Some(Process::start(&mut command, &log).unwrap());
    }

    /// Starts a replica that must refuse to run, and then again with the codes that it printed.
    pub async fn launch_with_consent(&mut self, at: usize) {
        self.launch(at);
        let status = eventually("it refuses to start", async || self.process(at).exited()).await;
        let log = self.log(at);
        assert_eq!(status.code(), Some(1), "{log}");
        let (_, codes) = log
            .rsplit_once("PAVANE_RESUME=")
            .unwrap_or_else(|| panic!("it printed no code:\n{log}"));
        self.launch_with(at, codes.lines().next());
    }

    pub fn kill(&mut self, at: usize) {
        self.replicas[at]
            .process
            .take()
            .into_iter()
            .for_each(|mut process| process.kill());
    }

    pub fn process(&mut self, at: usize) -> &mut Process {
        self.replicas[at].process.as_mut().unwrap()
    }

    pub fn log(&self, at: usize) -> String {
        std::fs::read_to_string(self.folder().join(format!("{at}.log"))).unwrap_or_default()
    }

    pub async fn ready(&mut self) {
        for Replica {
            only,
            port,
            process,
            ..
        } in &mut self.replicas
        {
            let Some(process) = process else { continue };
            eventually(&format!("{only} is ready"), async || {
                assert!(
                    process.exited().is_none(),
                    "{only} has ended:\n{}",
                    process.log_tail()
                );
                let probe = http::client()
                    .get(format!("http://127.0.0.1:{port}/healthz"))
                    .timeout(std::time::Duration::from_secs(2));
                (http::send(probe).await.0 == 200).then_some(())
            })
            .await;
        }
    }

    /// What the running replicas' health says is wrong.
    pub async fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for replica in self
            .replicas
            .iter()
            .filter(|replica| replica.process.is_some())
        {
            let probe = http::client().get(format!("http://127.0.0.1:{}/healthz", replica.port));
            let (_, health) = http::send(probe.timeout(std::time::Duration::from_secs(2))).await;
            let services = health
                .as_object()
                .into_iter()
                .flat_map(|services| services.values());
            problems.extend(
                services.filter_map(|service| service["problem"].as_str().map(String::from)),
            );
        }
        problems
    }

    /// The places of the replicas that run a service.
    pub fn of(&self, service: &str) -> Vec<usize> {
        (0..self.replicas.len())
            .filter(|&at| {
                self.replicas[at]
                    .only
                    .split(',')
                    .any(|name| name == service)
            })
            .collect()
    }

    pub fn url(&self, service: &str, path: &str) -> String {
        let replica = &self.replicas[self.of(service)[0]];
        format!(
            "http://127.0.0.1:{}{path}",
            if service == "tracker" {
                replica.tracker_port
            } else {
                replica.port
            }
        )
    }

    /// Runs the `pavane` command against this system.
    pub fn pavane(&self, arguments: &[&str]) -> Output {
        let mut command = program("pavane");
        command
            .args(arguments)
            .env("NATS_URL", self.nats_url())
            .envs(
                self.of("tracker")
                    .first()
                    .map(|_| ("PAVANE_TRACKER_URL", self.url("tracker", ""))),
            );
        command.envs(self.environment.clone()).output().unwrap()
    }
}

impl Drop for System {
    fn drop(&mut self) {
        for (at, replica) in self.replicas.iter_mut().enumerate() {
            if let Some(process) = replica
                .process
                .as_mut()
                .filter(|_| std::thread::panicking())
            {
                eprintln!("--- {at}: {}\n{}", replica.only, process.log_tail());
            }
            replica
                .process
                .take()
                .into_iter()
                .for_each(|mut process| process.kill());
        }
    }
}
