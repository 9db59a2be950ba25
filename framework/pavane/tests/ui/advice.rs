include!("events.in");

saga! { Checkout { Place: Order => Placed; Charge: Placed => Paid | Declined; } }

saga! { EitherTrigger { Place: Order => Placed; Charge: Placed | Reserved => Paid; } }

saga! { TwoRejections { Charge: Order => Paid | Declined | NoStock; } }

struct WaitsInAnOutcome;

#[pavane::handlers]
impl WaitsInAnOutcome {
    #[step(Checkout::Charge, compensate = none)]
    fn charge(&self) -> Outcome<Paid, Declined> {
        wait()
    }
}

struct TakesAPool;

#[pavane::handlers]
impl TakesAPool {
    #[step(Checkout::Charge, compensate = none)]
    async fn charge(&self, _: &pavane::sqlx::PgPool) -> Outcome<Paid, Declined> {
        Ok(Paid)
    }
}

struct ReactionTakesAService;

#[pavane::handlers]
impl ReactionTakesAService {
    #[on]
    async fn paid(&self, _: &Paid, _: &Service) {}
}

struct StepTakesAService;

#[pavane::handlers]
impl StepTakesAService {
    #[step(Checkout::Charge, compensate = none)]
    async fn charge(&self, _: &Placed, _: &pavane::Service) -> Outcome<Paid, Declined> {
        Ok(Paid)
    }
}
