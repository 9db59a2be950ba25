//! Whether a step may wait goes by its return type, however that is spelled.

use pavane::{Error, Finish};

use crate::fixtures::*;

saga! {
    Invoice {
        Send: Order  => Placed;
        Pay:  Placed => Paid | Declined;
    }
}

type Payment = Deferred<Paid, Declined>;

mod mine {
    /// This has the name of the type that may wait, but is an ordinary outcome.
    pub type Deferred<T> = pavane::Outcome<T>;
}

struct Billing;

#[pavane::handlers]
impl Billing {
    #[step(Invoice::Send, compensate = none)]
    fn send(&self) -> mine::Deferred<Placed> {
        Ok(Placed::default())
    }

    #[step(Invoice::Pay, compensate = none)]
    fn pay(&self) -> Payment {
        wait()
    }
}

#[tokio::test]
async fn only_a_step_whose_type_can_wait_can_be_finished() -> Result<()> {
    let test = Harness::new();
    let billing = test
        .service("billing", |service| service.handle(Billing))
        .await;
    let token = billing.start::<Invoice>("i", &order("")).await?.token();
    test.quiet().await;
    let finish = billing
        .finish(Invoice::Send, token, Ok(Placed::default()))
        .await;
    assert!(matches!(finish, Err(Error::Config(_))));

    let finish = billing
        .finish(Invoice::Pay, token, Ok(Paid::default()))
        .await?;
    assert_eq!(finish, Finish::Accepted);
    assert!(test.settled::<Invoice>("i").await.is_committed());
    Ok(())
}
