//! An example's services as separate processes, around real servers.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use async_nats::jetstream;
use pavane::Config;
use pavane::admin::Operator;
use pavane_dev::{Nats, Postgres, Process, Proxy, free_port};
use tempfile::TempDir;

use crate::http::{self, Reply};
use crate::{eventually, nats, program, wait_until};

/// The services that have a step in the shop's checkout.
pub const CHECKOUT: [&str; 4] = ["orders", "inventory", "payments", "shipping"];

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the services keep their stores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Database {
    Sqlite,
    Postgres,
    /// PostgreSQL behind a proxy, so that a test can disturb its connections or fail it over.
    PostgresBehindProxy,
}

/// One process of the example, which may or may not be running.
pub struct Replica {
    /// The value of its `--only` flag: the services that it runs, with commas between them.
    pub only: String,
    pub port: u16,
    pub tracker_port: u16,
    pub process: Option<Process>,
}

impl Replica {
    async fn health(&self) -> Reply {
        let url = format!("http://127.0.0.1:{}/healthz", self.port);
        http::send(http::client().get(url).timeout(PROBE_TIMEOUT)).await
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill();
        }
    }
}

/// The servers and the processes of one test. Methods name a replica by its index in `replicas`.
///
/// Fields are dropped in order, so the services stop before their servers.
pub struct System {
    pub replicas: Vec<Replica>,
    pub nats: Vec<Nats>,
    pub postgres: Option<Postgres>,
    /// If there are any, services reach the NATS nodes through these.
    pub nats_proxies: Vec<Proxy>,
    /// If this is set, services reach PostgreSQL by this URL.
    pub pooler_url: Option<String>,
    /// The program that replicas run.
    pub example: &'static str,
    /// The value of their `--deadline` flag.
    pub deadline: &'static str,
    /// Environment variables for every program that is started from now on.
    pub environment: Vec<(String, String)>,
    folder: TempDir,
}

impl System {
    /// Starts the servers, and no service yet. `nats_nodes` is 1 or 3.
    pub fn new(nats_nodes: usize, database: Database) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let nats = if nats_nodes == 1 {
            vec![nats::start_single(folder.path())]
        } else {
            nats::start_cluster(folder.path())
        };
        let postgres = match database {
            Database::Sqlite => None,
            Database::Postgres => Some(Postgres::start().unwrap()),
            Database::PostgresBehindProxy => Some(Postgres::start_with_movable_address().unwrap()),
        };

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

    /// Starts one NATS server.
    pub fn on_sqlite() -> Self {
        Self::new(1, Database::Sqlite)
    }

    /// Starts one NATS server and PostgreSQL.
    pub fn on_postgres() -> Self {
        Self::new(1, Database::Postgres)
    }

    /// The temporary folder that holds NATS's data, the SQLite stores and the logs.
    pub fn folder(&self) -> PathBuf {
        self.folder.path().into()
    }

    /// Sets an environment variable for every program that is started from now on.
    pub fn set_variable(&mut self, name: &str, value: impl Into<String>) {
        self.environment.push((name.into(), value.into()));
    }

    pub fn postgres(&self) -> &Postgres {
        self.postgres.as_ref().expect("this system uses SQLite")
    }

    pub fn postgres_mut(&mut self) -> &mut Postgres {
        self.postgres.as_mut().expect("this system uses SQLite")
    }

    /// Runs statements on PostgreSQL, and returns what `psql` prints.
    pub fn sql(&self, statements: &str) -> String {
        self.postgres().sql(statements).unwrap()
    }

    /// The URLs of the NATS nodes themselves, which bypass any proxies.
    pub fn nats_url(&self) -> String {
        let urls: Vec<String> = self.nats.iter().map(Nats::url).collect();
        urls.join(",")
    }

    fn nats_url_for_services(&self) -> String {
        if self.nats_proxies.is_empty() {
            return self.nats_url();
        }
        let url = |proxy: &Proxy| format!("nats://127.0.0.1:{}", proxy.port());
        let urls: Vec<String> = self.nats_proxies.iter().map(url).collect();
        urls.join(",")
    }

    fn database_url(&self) -> Option<String> {
        match &self.pooler_url {
            Some(url) => Some(url.clone()),
            None => self.postgres.as_ref().map(Postgres::url),
        }
    }

    /// The settings for a service that runs in the test's own process.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.nats.url = self.nats_url_for_services();
        config.data = self.folder();
        config.database_url = self.database_url();
        config
    }

    pub async fn operator(&self) -> Operator {
        Operator::connect("test", &self.config()).await.unwrap()
    }

    /// A new connection to JetStream, with which a test can read or change streams directly.
    pub async fn jetstream(&self) -> jetstream::Context {
        jetstream::new(async_nats::connect(self.nats_url()).await.unwrap())
    }

    /// Kills the first NATS server, deletes its data, and starts it again.
    pub fn wipe_nats(&mut self) {
        let server = &mut self.nats[0];
        server.kill();
        std::fs::remove_dir_all(server.data()).unwrap();
        server.restart().unwrap();
    }

    /// Adds a replica without starting it, and returns its index.
    pub fn define(&mut self, only: &str) -> usize {
        self.replicas.push(Replica {
            only: only.into(),
            port: free_port().unwrap(),
            tracker_port: free_port().unwrap(),
            process: None,
        });
        self.replicas.len() - 1
    }

    /// Starts a replica for each value of `--only`, and waits until all are ready.
    pub async fn add(&mut self, replicas: impl IntoIterator<Item = &str>) {
        for only in replicas {
            let index = self.define(only);
            self.launch(index);
        }
        self.ready().await;
    }

    /// The command that runs some of the example's services against this system's servers.
    pub fn command(&self, only: &str, port: u16, tracker_port: u16) -> Command {
        let mut command = program(self.example);
        command
            .arg("--no-traffic")
            .args(["--only", only])
            .args(["--nats", &self.nats_url_for_services()])
            .args(["--deadline", self.deadline])
            .args(["--http", &format!("127.0.0.1:{port}")])
            .args(["--tracker", &format!("127.0.0.1:{tracker_port}")]);
        if let Some(url) = self.database_url() {
            command.args(["--postgres", &url]);
        }
        command.env("PAVANE_DATA", self.folder());
        command.envs(self.environment.clone());
        command
    }

    /// Starts a replica's process, after killing it if it runs.
    pub fn launch(&mut self, index: usize) {
        self.launch_resuming(index, None);
    }

    /// Starts a replica that must refuse to run until a person agrees, and then starts it again
    /// with the resume codes that it printed.
    pub async fn launch_with_resume_code(&mut self, index: usize) {
        self.launch(index);
        let status = eventually("it refuses to start", async || self.process(index).exited()).await;
        let log = self.log(index);
        assert_eq!(status.code(), Some(1), "{log}");

        let Some((_, codes)) = log.rsplit_once("PAVANE_RESUME=") else {
            panic!("it printed no code:\n{log}");
        };
        self.launch_resuming(index, codes.lines().next());
    }

    fn launch_resuming(&mut self, index: usize, resume_codes: Option<&str>) {
        self.kill(index);

        let replica = &self.replicas[index];
        let mut command = self.command(&replica.only, replica.port, replica.tracker_port);
        if let Some(codes) = resume_codes {
            command.env("PAVANE_RESUME", codes);
        }
        let process = Process::start(&mut command, &self.log_path(index)).unwrap();
        self.replicas[index].process = Some(process);
    }

    /// Kills a replica's process, if it runs.
    pub fn kill(&mut self, index: usize) {
        self.replicas[index].kill();
    }

    pub fn process(&mut self, index: usize) -> &mut Process {
        self.replicas[index].process.as_mut().unwrap()
    }

    /// What a replica has printed.
    pub fn log(&self, index: usize) -> String {
        std::fs::read_to_string(self.log_path(index)).unwrap_or_default()
    }

    fn log_path(&self, index: usize) -> PathBuf {
        self.folder().join(format!("{index}.log"))
    }

    /// Waits until every replica that was started is ready, and panics if one has exited.
    pub async fn ready(&mut self) {
        for replica in &mut self.replicas {
            if replica.process.is_none() {
                continue;
            }
            let only = replica.only.clone();
            wait_until(&format!("{only} is ready"), async || {
                if let Some(process) = &mut replica.process
                    && process.exited().is_some()
                {
                    panic!("{only} has exited:\n{}", process.log_tail());
                }
                replica.health().await.status == 200
            })
            .await;
        }
    }

    /// The problems that the health probes of the running replicas report.
    pub async fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for replica in &self.replicas {
            if replica.process.is_none() {
                continue;
            }
            let health = replica.health().await.body;
            let Some(services) = health.as_object() else {
                continue;
            };
            for service in services.values() {
                if let Some(problem) = service["problem"].as_str() {
                    problems.push(problem.to_owned());
                }
            }
        }
        problems
    }

    /// The replicas whose `--only` flag names a service, or the tracker.
    pub fn replicas_of(&self, service: &str) -> Vec<&Replica> {
        self.replicas
            .iter()
            .filter(|replica| replica.only.split(',').any(|name| name == service))
            .collect()
    }

    /// The URL of a path at the first replica of a service, or of the tracker.
    pub fn url(&self, service: &str, path: &str) -> String {
        let replica = self.replicas_of(service)[0];
        let port = if service == "tracker" {
            replica.tracker_port
        } else {
            replica.port
        };
        format!("http://127.0.0.1:{port}{path}")
    }

    /// Runs the `pavane` command against this system.
    pub fn pavane(&self, arguments: &[&str]) -> Output {
        let mut command = program("pavane");
        command.args(arguments).env("NATS_URL", self.nats_url());
        if !self.replicas_of("tracker").is_empty() {
            command.env("PAVANE_TRACKER_URL", self.url("tracker", ""));
        }
        command.envs(self.environment.clone()).output().unwrap()
    }
}

/// Kills the replicas. If the test is failing, it first prints the end of each one's log.
impl Drop for System {
    fn drop(&mut self) {
        for (index, replica) in self.replicas.iter_mut().enumerate() {
            if let Some(process) = &replica.process
                && std::thread::panicking()
            {
                eprintln!("--- {index}: {}\n{}", replica.only, process.log_tail());
            }
            replica.kill();
        }
    }
}

/// Makes the folder `to` a copy of the folder `from`, and deletes whatever `to` held.
pub fn copy_folder(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    let status = Command::new("cp").arg("-R").args([from, to]).status();
    assert!(status.unwrap().success());
}
