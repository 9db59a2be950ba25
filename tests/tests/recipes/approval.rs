//! Waits for a person to approve or refuse.

use pavane::prelude::*;
use pavane::{Finish, Token};

#[derive(Event, Serialize, Deserialize)]
#[event("expenses.requested")]
pub struct NewExpense {
    cents: u64,
}

#[derive(Event, Serialize, Deserialize)]
#[event("expenses.approved")]
pub struct Approved {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("expenses.refused")]
pub struct Refused {}

saga! {
    pub Expense {
        Review: NewExpense => Approved | Refused, deadline = "3days";
    }
}

/// An expense that waits for a manager. `Service::list` gives the manager's inbox.
#[derive(Entity, Serialize, Deserialize)]
#[entity("open_review")]
struct OpenReview {
    cents: u64,
    token: Token,
}

struct Reviews;

#[pavane::handlers]
impl Reviews {
    #[step(Expense::Review, complete = remove, compensate = remove)]
    fn ask(
        &self,
        expense: &NewExpense,
        call: &Call,
        #[key] review: &mut One<OpenReview>,
    ) -> Deferred<Approved, Refused> {
        if expense.cents < 10_000 {
            return skip(Approved {});
        }
        review.set(OpenReview {
            cents: expense.cents,
            token: call.token(),
        });
        wait()
    }

    fn remove(&self, #[key] review: &mut One<OpenReview>) {
        review.delete();
    }
}

/// Call this from the route behind the manager's two buttons.
async fn answer(
    expenses: &Service,
    review: &OpenReview,
    answer: Result<Approved, Refused>,
) -> Result<&'static str> {
    let finish = expenses.finish(Expense::Review, review.token, answer);
    Ok(match finish.await? {
        Finish::Accepted | Finish::Duplicate => "Your answer is recorded.",
        Finish::Conflict => "Somebody else has answered otherwise.",
        Finish::TooLate => "This expense has expired or was withdrawn.",
        Finish::Unknown => "This expense is not known.",
    })
}

mod tests {
    use std::time::Duration;

    use pavane::Status;
    use pavane::testing::Harness;

    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    /// Starts an expense that needs a manager, and returns its service and the open review.
    async fn large_expense(test: &Harness) -> Result<(Service, OpenReview)> {
        let expenses = test
            .service("expenses", |service| service.handle(Reviews))
            .await;
        test.start::<Expense>("e-1", &NewExpense { cents: 50_000 })
            .await;
        let review = expenses.get::<OpenReview>("e-1").await?.unwrap().value;
        Ok((expenses, review))
    }

    #[tokio::test]
    async fn an_approval_commits_and_the_first_answer_stands() -> Result<()> {
        let test = Harness::new();
        let (expenses, review) = large_expense(&test).await?;
        test.advance(2 * DAY).await;
        assert!(matches!(
            test.status::<Expense>("e-1").await,
            Status::Running
        ));

        let first = answer(&expenses, &review, Ok(Approved {})).await?;
        let second = answer(&expenses, &review, Err(Refused {})).await?;

        assert_eq!(first, "Your answer is recorded.");
        assert_eq!(second, "Somebody else has answered otherwise.");
        assert!(test.settled::<Expense>("e-1").await.is_committed());
        assert!(expenses.get::<OpenReview>("e-1").await?.is_none());
        Ok(())
    }

    #[tokio::test]
    async fn a_refusal_aborts_and_empties_the_inbox() -> Result<()> {
        let test = Harness::new();
        let (expenses, review) = large_expense(&test).await?;

        answer(&expenses, &review, Err(Refused {})).await?;

        let verdict = test.settled::<Expense>("e-1").await;
        assert!(matches!(verdict, Verdict::Aborted(Abort::Rejected(_))));
        assert!(expenses.get::<OpenReview>("e-1").await?.is_none());
        Ok(())
    }

    #[tokio::test]
    async fn an_answer_after_the_deadline_is_too_late() -> Result<()> {
        let test = Harness::new();
        let (expenses, review) = large_expense(&test).await?;
        test.advance(4 * DAY).await;

        let late = answer(&expenses, &review, Ok(Approved {})).await?;

        assert_eq!(late, "This expense has expired or was withdrawn.");
        let verdict = test.settled::<Expense>("e-1").await;
        assert!(matches!(verdict, Verdict::Aborted(Abort::Deadline)));
        assert!(expenses.get::<OpenReview>("e-1").await?.is_none());
        Ok(())
    }

    #[tokio::test]
    async fn a_small_expense_needs_nobody() {
        let test = Harness::new();
        test.service("expenses", |service| service.handle(Reviews))
            .await;
        let verdict = test.run::<Expense>("e-1", &NewExpense { cents: 500 }).await;
        assert!(verdict.is_committed());
    }
}
