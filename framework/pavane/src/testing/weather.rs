//! The faults that a storm brings about from outside the replicas. All but a partition are over within seconds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use pavane_protocol::{Action, Target};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::cluster::{Cluster, DAY};
use super::member::{Member, Recipe, Replica};
use super::world::{Outage, Server, World};
use super::{Harness, Hazard};
use crate::Error;
use crate::testing::memory_store::Disk;

const FIRST_PAUSE: Duration = Duration::from_millis(300);
const LAST_PAUSE: Duration = Duration::from_secs(20);
/// Outlasts a lease, a claim, and the wait for a silent connection.
const LONGEST_OUTAGE: Duration = Duration::from_secs(12);
/// Ample time for a replica that could not publish in the storm to take over after it.
const PARTITION: Duration = Duration::from_secs(120);
const PARTITION_IN_STORM: Duration = Duration::from_secs(20);
/// How far a standby may be behind.
const MOST_LAG: Duration = Duration::from_secs(3);

pub(super) struct Weather<'a> {
    pub harness: &'a Harness,
    pub cluster: &'a Cluster,
    pub world: &'a World,
    /// No fault begins once this is cancelled.
    pub calm: &'a CancellationToken,
}

impl Weather<'_> {
    /// Returns once the storm is over, and so is each fault.
    pub async fn blow(&self) {
        use Hazard::*;
        let members = self.cluster.running();
        tokio::join!(
            biased;
            self.repeat(&[BrokerLoss, Purge, Damage], async |hazard, _| self.harm_broker(hazard)),
            self.harm_stores(),
            self.repeat(&[FullStream], async |_, _| self.fill_stream().await),
            self.repeat(&[Followers], async |_, _| self.cluster.broker.hold_back_followers()),
            self.repeat(&[Strays], async |_, member| self.start_stray(&member).await),
            self.repeat(&[Outages], async |_, member| self.break_connections(&member).await),
            self.partition_leader(),
            self.repeat(&[ClockAhead], async |_, member| self.put_clock_ahead(&member).await),
            self.repeat(&[Restarts], async |_, member| self.roll(&member, None).await),
            self.repeat(&[Meddling], async |_, member| self.meddle(&member).await),
            join_all(members.iter().map(|member| self.deploy_next_build(member))),
        );
    }

    /// Strikes a service with one of those hazards that the run has, at ever longer intervals.
    async fn repeat(&self, hazards: &[Hazard], mut strike: impl AsyncFnMut(Hazard, Arc<Member>)) {
        let mut pause = FIRST_PAUSE;
        while let Some(&hazard) = self
            .world
            .pick(hazards.iter().filter(|&&hazard| self.cluster.has(hazard)))
            && self.lasts(pause).await
            && let Some(member) = self.world.pick(self.cluster.running())
        {
            self.world.count_fault();
            tracing::debug!(service = %member.name, ?hazard, "a fault strikes");
            strike(hazard, member).await;
            pause = (pause * 3).min(LAST_PAUSE);
        }
    }

    /// Waits for up to this long, and tells whether the storm is still on.
    async fn lasts(&self, most: Duration) -> bool {
        timeout(self.world.up_to(most), self.calm.cancelled())
            .await
            .is_err()
    }

    fn harm_broker(&self, hazard: Hazard) {
        let broker = &self.cluster.broker;
        match hazard {
            Hazard::Purge => broker.purge(),
            Hazard::Damage => broker.damage(),
            _ => broker.lose_data(),
        }
        if self.cluster.has(Hazard::Followers) {
            broker.hold_back_followers();
        }
    }

    async fn fill_stream(&self) {
        self.cluster.broker.state.lock().is_full = true;
        sleep(self.world.up_to(LONGEST_OUTAGE)).await;
        self.cluster.broker.state.lock().is_full = false;
    }

    async fn harm_stores(&self) {
        use Hazard::*;
        let goes_back = [Backup, Failover, Rewind]
            .into_iter()
            .any(|hazard| self.cluster.has(hazard));
        let mut backups = BTreeMap::new();
        if self.cluster.has(Backup) {
            backups.extend(
                self.cluster
                    .running()
                    .iter()
                    .map(|member| (member.name.clone(), member.back_up())),
            );
        }
        let strike = async |hazard, member: Arc<Member>| match hazard {
            StoreLoss => member.lose_store(!goes_back),
            _ if member.recovery.is_rebuilding() => {}
            Backup => match backups.remove(&member.name) {
                Some(backup) => {
                    member.kill();
                    member.put_back(backup);
                }
                None => _ = backups.insert(member.name.clone(), member.back_up()),
            },
            _ => self.take_store_back(&member, hazard == Failover).await,
        };
        self.repeat(&[StoreLoss, Backup, Failover, Rewind], strike)
            .await;
    }

    /// Loses the commits of the last moments. If the broker was out of reach, they are in no journal.
    async fn take_store_back(&self, member: &Member, changes_epoch: bool) {
        let standby = member.back_up();
        let lag = self.world.up_to(MOST_LAG);
        if self.world.one_in(2) {
            self.cut_off(
                member,
                Server::Broker,
                lag + self.world.up_to(Duration::from_millis(100)),
            );
        }
        sleep(lag).await;
        tracing::debug!(service = %member.name, ?lag, "its store goes back");
        if changes_epoch {
            member.fail_over_to(standby);
        } else {
            member.put_back(standby);
        }
    }

    /// Starts an empty store or a copy at another address, and again after each refusal, as a supervisor would.
    async fn start_stray(&self, member: &Member) {
        if member.is_passive() || member.recovery.is_rebuilding() {
            return;
        }
        let disk = Arc::new(Disk::new(
            format!("a stray disk of {}", member.name),
            self.cluster.has(Hazard::Overlap),
        ));
        disk.shift.add(member.disk.shift.micros());
        let is_copy = self.world.one_in(2);
        if is_copy {
            disk.replace(member.disk.tables.lock().clone());
        }
        if self.world.one_in(2) {
            self.cut_off(member, Server::Broker, self.world.up_to(LONGEST_OUTAGE));
        }
        let build = member.slots.lock()[0].build.clone();
        let mut consent = None;
        for _ in 0..=self.world.below(2) {
            let Ok((stray, starting)) = member
                .launch(self.cluster, &build, disk.clone(), consent.clone())
                .await
            else {
                return;
            };
            let kind = if is_copy {
                "a copy of its store"
            } else {
                "an empty store"
            };
            match stray.site.killed.run_until_cancelled(starting).await {
                Some(Ok(())) => self
                    .cluster
                    .fail(format!("P8: {kind} was let run as {}", member.name)),
                Some(Err(error))
                    if !error.is_transient() && !matches!(error, Error::Recovery(_)) =>
                {
                    self.cluster.fail(format!(
                        "{kind} could not start as {}: {error}",
                        member.name
                    ));
                }
                Some(Err(refusal)) if self.cluster.flaw == Some(super::Flaw::NoConsent) => {
                    consent = refusal.resume_code().map(String::from);
                }
                _ => {}
            }
            stray.site.killed.cancel();
        }
    }

    async fn break_connections(&self, member: &Member) {
        let server = if self.world.one_in(2) {
            Server::Store
        } else {
            Server::Broker
        };
        let span = self.world.up_to(LONGEST_OUTAGE);
        self.cut_off(member, server, span);
        sleep(span).await;
    }

    /// A leader that is cut off has to say so, and to give way.
    async fn partition_leader(&self) {
        if !self.cluster.has(Hazard::Partition)
            || self.cluster.replicas == 1
            || !self.lasts(FIRST_PAUSE).await
        {
            return;
        }
        let Some(member) = self
            .world
            .pick(self.cluster.running())
            .filter(|member| !member.is_passive())
        else {
            return;
        };
        let leads = |replica: &Replica| replica.service.replica.membership.lease_end().is_some();
        let Some(leader) = member.replicas().into_iter().find(leads) else {
            return;
        };
        let server = if self.world.one_in(3) {
            Server::Store
        } else {
            Server::Broker
        };
        let until = Instant::now() + PARTITION;
        self.world.count_fault();
        leader.site.cut_off(Outage {
            server,
            is_silent: self.world.one_in(2),
            until,
        });

        let watched = async {
            sleep(PARTITION_IN_STORM).await;
            let is_calm = self.calm.is_cancelled();
            sleep_until(until - Duration::from_secs(1)).await;
            if leader.service.health().problem.is_none() {
                self.cluster.fail(format!(
                    "health: a replica of {} is cut off, and names no problem",
                    member.name
                ));
            }
            if is_calm && leads(&leader) && member.ready().len() > 1 {
                self.cluster.fail(format!(
                    "lease: a leader of {} that cannot publish has not given way",
                    member.name
                ));
            }
            sleep_until(until).await;
        };
        leader.site.killed.run_until_cancelled(watched).await;
    }

    /// Keeps one of the service's replicas from a server, or all of them.
    fn cut_off(&self, member: &Member, server: Server, span: Duration) {
        let outage = Outage {
            server,
            is_silent: self.world.one_in(2),
            until: Instant::now() + span,
        };
        let mut replicas = member.replicas();
        if self.world.one_in(2) {
            replicas = Vec::from_iter(self.world.pick(replicas));
        }
        for replica in replicas {
            replica.site.cut_off(outage);
        }
    }

    async fn put_clock_ahead(&self, member: &Member) {
        member.disk.server.lock().clock_error = 2 * DAY + self.world.up_to(30 * DAY);
        sleep(self.world.up_to(Duration::from_secs(8))).await;
        member.disk.server.lock().clock_error = Duration::ZERO;
    }

    /// Drains or kills each replica in turn. With a `build`, that is what starts in its place.
    async fn roll(&self, member: &Member, build: Option<&Recipe>) {
        for at in 0..self.cluster.replicas {
            let replica = {
                let slot = &mut member.slots.lock()[at];
                if let Some(build) = build {
                    slot.build = build.clone();
                }
                slot.replica.clone()
            };
            let Some(replica) = replica else { continue };
            if self.world.one_in(4) {
                replica.site.killed.cancel();
            }
            replica.service.replica.lifecycle.stopping.cancel();
            replica.site.killed.cancelled().await;
            self.lasts(Duration::from_secs(4)).await;
        }
    }

    async fn deploy_next_build(&self, member: &Member) {
        let Some(new) = member.next_build.lock().clone() else {
            return;
        };
        let old = member.slots.lock()[0].build.clone();
        self.lasts(Duration::from_secs(2)).await;
        self.roll(member, Some(&new)).await;
        while self.lasts(Duration::from_secs(4)).await && !self.world.one_in(3) {
            self.world.count_fault();
            self.roll(member, Some(&old)).await;
            self.lasts(Duration::from_secs(6)).await;
            self.roll(member, Some(&new)).await;
        }
        member.next_build.lock().take();
    }

    /// Does what people do to a running service, as far as that must not change what its sagas come to.
    async fn meddle(&self, member: &Member) {
        let Some(service) = self
            .world
            .pick(member.ready())
            .filter(|_| !member.is_passive())
        else {
            return;
        };
        let registry = &service.replica.service.registry;
        let steps = registry
            .participants
            .values()
            .flatten()
            .filter(|handler| !handler.step.is_empty());
        if let Some(step) = self.world.pick(steps) {
            let latest = self
                .cluster
                .broker
                .state
                .lock()
                .history
                .iter()
                .rev()
                .find_map(|event| event.saga.clone());
            let action = match latest {
                Some(saga) if self.world.one_in(2) => {
                    Action::Retry(Target::Step(saga.run, step.name.clone()))
                }
                _ => Action::Replay {
                    handler: step.name.clone(),
                    from: 1,
                    saga: None,
                },
            };
            self.harness
                .give_order(&self.harness.new_order(&member.name, action));
        }
        if let Some(saga) = self.world.pick(registry.owned.values()) {
            let id = format!("mistyped-{:x}", self.world.below(u64::MAX));
            self.harness.try_cancel(&service, saga, &id).await;
        }
    }
}
