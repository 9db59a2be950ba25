//! Starts a saga inside an axum route's transaction, on real PostgreSQL and NATS.

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::put;
use axum::{Json, Router};
use pavane::Config;
use pavane::prelude::*;
use pavane::sqlx::{self, PgConnection, PgPool};

#[derive(Event, Serialize, Deserialize)]
#[event("orders.requested")]
pub struct NewOrder {
    cents: i64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("orders.placed")]
pub struct Placed {
    cents: i64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("payments.approved")]
pub struct Approved {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("payments.declined")]
pub struct Declined {}

saga! {
    pub Checkout(deadline = "5min") {
        Place:   NewOrder => Placed;
        Approve: Placed   => Approved | Declined;
    }
}

#[derive(Clone)]
struct App {
    pool: PgPool,
    orders: Service,
}

async fn routes(pool: PgPool, config: Config) -> Result<Router> {
    let builder = Service::builder("orders", config).pool(pool.clone());
    let orders = builder.handle(Orders).spawn().await?;
    let routes = Router::new().route("/orders/{id}", put(place_order));
    Ok(routes.with_state(App { pool, orders }))
}

async fn place_order(
    State(app): State<App>,
    Path(id): Path<String>,
    Json(order): Json<NewOrder>,
) -> axum::response::Result<StatusCode> {
    let mut tx = app.pool.begin().await.map_err(database_failed)?;

    let start = app.orders.start::<Checkout>(&id, &order);
    let saga = start.within(&mut tx).await?;
    if saga.is_new() {
        sqlx::query("INSERT INTO orders (id, cents, status) VALUES ($1, $2, 'pending')")
            .bind(&id)
            .bind(order.cents)
            .execute(&mut *tx)
            .await
            .map_err(database_failed)?;
    }

    tx.commit().await.map_err(database_failed)?;
    Ok(StatusCode::ACCEPTED)
}

fn database_failed(error: sqlx::Error) -> StatusCode {
    eprintln!("the order was not placed: {error}");
    StatusCode::INTERNAL_SERVER_ERROR
}

struct Orders;

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, complete = confirm, compensate = cancel)]
    fn place(&self, order: &NewOrder) -> Outcome<Placed> {
        Ok(Placed { cents: order.cents })
    }

    async fn confirm(&self, call: &Call, db: &mut PgConnection) -> Result<()> {
        let update = sqlx::query("UPDATE orders SET status = 'confirmed' WHERE id = $1");
        update.bind(call.saga_id()).execute(db).await?;
        Ok(())
    }

    async fn cancel(&self, call: &Call, db: &mut PgConnection) -> Result<()> {
        let update = sqlx::query("UPDATE orders SET status = 'cancelled' WHERE id = $1");
        update.bind(call.saga_id()).execute(db).await?;
        Ok(())
    }
}

mod tests {
    use pavane_dev::{Nats, Postgres};
    use pavane_tests::eventually;

    use super::*;

    struct Payments;

    #[pavane::handlers]
    impl Payments {
        #[step(Checkout::Approve, compensate = none)]
        fn approve(&self, order: &Placed) -> Outcome<Approved, Declined> {
            if order.cents > 1000 {
                return reject(Declined {});
            }
            Ok(Approved {})
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_row_and_the_saga_commit_together_or_not_at_all() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let nats = Nats::start(folder.path())?;
        let postgres = Postgres::start()?;
        postgres.sql(
            "CREATE TABLE public.orders (id text, cents bigint CHECK (cents > 0), status text)",
        )?;
        let mut config = Config::default();
        config.nats.url = nats.url();
        config.data = folder.path().join("data");

        let payments = Service::builder("payments", config.clone());
        let _payments = payments.handle(Payments).spawn().await?;
        let routes = routes(PgPool::connect(&postgres.url()).await?, config).await?;
        let listener = pavane::web::listen("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        tokio::spawn(axum::serve(listener, routes).into_future());

        pavane::install_tls_provider();
        let client = reqwest::Client::builder().no_proxy().build()?;
        let place = async |id: &str, cents: i64| {
            let request = client.put(format!("http://{address}/orders/{id}"));
            let answer = request.json(&NewOrder { cents }).send().await.unwrap();
            answer.status()
        };

        // The insert breaks the table's check. Had the saga stayed, its id would now be taken.
        assert_eq!(place("small", 0).await, StatusCode::INTERNAL_SERVER_ERROR);
        assert_eq!(place("small", 500).await, StatusCode::ACCEPTED);
        assert_eq!(place("small", 500).await, StatusCode::ACCEPTED);
        assert_eq!(place("small", 600).await, StatusCode::CONFLICT);
        assert_eq!(place("large", 5000).await, StatusCode::ACCEPTED);

        let rows = eventually("no order is pending", async || {
            let rows = postgres
                .sql("SELECT * FROM public.orders ORDER BY id")
                .unwrap();
            if rows.contains("pending") {
                None
            } else {
                Some(rows)
            }
        })
        .await;
        assert_eq!(rows.trim(), "large|5000|cancelled\nsmall|500|confirmed");
        Ok(())
    }
}
