//! Runs NATS, the tracker and every service in one process, for development.
//!
//! In production each service is a program of its own. It calls `Telemetry::init("wallet")` for
//! its logs, and then `Service::from_env("wallet")?.handle(Wallet).run().await`.

use app::flow::{BookSeat, Booking};
use app::seats::Seats;
use app::wallet::{self, Wallet};
use pavane::prelude::*;
use pavane::{Config, Telemetry, web};
use pavane_dev::Servers;
use pavane_tracker::Tracker;
use tokio::net::TcpListener;

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    let servers = Servers::start(&config.data)?;
    config.nats.url = servers.nats_url();

    let collector = servers.jaeger().map(|jaeger| jaeger.collector_url());
    let _telemetry = Telemetry::with_collector("@name@", collector.as_deref())?;

    tokio::runtime::Runtime::new()?.block_on(run(config))
}

async fn run(config: Config) -> Result<()> {
    let shutdown = pavane::shutdown_signal();
    let service = |name| Service::builder(name, config.clone()).shutdown(shutdown.clone());
    let builders = vec![
        service("seats").handle(Seats),
        service("wallet").handle(Wallet),
    ];
    let services = pavane::spawn_all(builders).await?;
    let seats = &services[0];
    let wallet = &services[1];

    let listener = listen().await?;
    let address = listener.local_addr()?;
    let tracker = Tracker::start(config, Default::default(), listener, shutdown).await?;

    // There is money for one seat, so the second booking is aborted and its seat is released.
    wallet::open(wallet, "customer-1", 5000).await?;
    for (id, seat) in [("booking-1", "A1"), ("booking-2", "A2")] {
        let request = BookSeat {
            seat: seat.into(),
            customer: "customer-1".into(),
            cents: 4000,
        };
        let booking = seats.start::<Booking>(id, &request).await?;
        let verdict = booking.settled().await?;
        println!("{verdict:?}: http://{address}/sagas/booking/{id}");
    }

    // Serves the tracker's pages until Ctrl-C.
    tokio::try_join!(tracker.serve(), seats.stopped(), wallet.stopped())?;
    Ok(())
}

/// Listens on the tracker's usual port, or on any free one if that is taken.
async fn listen() -> Result<TcpListener> {
    if let Ok(listener) = web::listen("127.0.0.1:8090").await {
        return Ok(listener);
    }
    Ok(web::listen("127.0.0.1:0").await?)
}
