include!("events.in");

saga! { Checkout { Place: Order => Placed; Reserve: Placed => Reserved | NoStock; Charge: Reserved => Paid | Declined; } }

struct WrongTypes;

#[pavane::handlers]
impl WrongTypes {
    #[step(Checkout::Reserve, compensate = none)]
    fn reserve(&self, _: &Paid) -> Outcome<Reserved, Declined> {
        Ok(Reserved)
    }
}

struct NoUndo;

#[pavane::handlers]
impl NoUndo {
    #[step(Checkout::Reserve)]
    fn reserve(&self, _: &Placed) -> Outcome<Reserved, NoStock> {
        Ok(Reserved)
    }
}

struct RejectionAsError;

#[pavane::handlers]
impl RejectionAsError {
    #[step(Checkout::Reserve, compensate = none)]
    fn reserve(&self, _: &Placed) -> Outcome<Reserved, NoStock> {
        Err(NoStock)?
    }
}

struct UndoNeedsAnAnswer;

#[pavane::handlers]
impl UndoNeedsAnAnswer {
    #[step(Checkout::Charge, compensate = refund)]
    async fn charge(&self, _: &Reserved) -> Outcome<Paid, Declined> {
        Ok(Paid)
    }

    async fn refund(&self, _: &Paid) {}
}

struct ViewThatEmits;

#[pavane::view("sales")]
impl ViewThatEmits {
    #[on]
    fn count(&self, _: &Paid, _: &mut Context) {}
}

saga! { LastIsNotFinal { Place: Order => Placed; Charge: Placed => Paid; } }

struct WritesWithNoUndo;

#[pavane::handlers]
impl WritesWithNoUndo {
    #[step(LastIsNotFinal::Charge, compensate = none)]
    async fn charge(&self, _: pavane::Sql<'_>) -> Outcome<Paid> {
        Ok(Paid)
    }
}
