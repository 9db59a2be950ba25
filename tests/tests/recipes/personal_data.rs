//! Keeps personal data out of events, and masks what has to travel.

use std::sync::Arc;

use parking_lot::Mutex;
use pavane::prelude::*;

#[derive(Event, Serialize, Deserialize)]
#[event("accounts.reset_requested")]
struct ResetRequested {
    /// An id that says nothing about the person.
    customer: String,
    #[event(secret)]
    code: String,
}

/// The address is stored by this service alone.
#[derive(Entity, Serialize, Deserialize)]
#[entity("contact")]
struct Contact {
    email: String,
}

struct Mailer {
    mail: MailClient,
}

#[pavane::handlers]
impl Mailer {
    #[on]
    async fn send_code(
        &self,
        reset: &ResetRequested,
        #[key(&reset.customer)] contact: &One<Contact>,
    ) -> Result<()> {
        // The customer may have been erased since the event was published.
        let Some(contact) = contact.as_ref() else {
            return Ok(());
        };
        self.mail.send(&contact.email, &reset.code).await
    }
}

async fn erase(mailer: &Service, customer: &str) -> Result<()> {
    let delete = |contact: &mut One<Contact>, _: &mut Context| {
        contact.delete();
        Ok(())
    };
    mailer.update(customer, delete).await?;
    Ok(())
}

/// Stands in for a mail server. Like many real ones, it quotes a message that it refuses.
#[derive(Clone, Default)]
struct MailClient {
    sent: Arc<Mutex<Vec<String>>>,
}

impl MailClient {
    async fn send(&self, email: &str, text: &str) -> Result<()> {
        if !email.contains('@') {
            return fatal(format!("cannot deliver {text}"));
        }
        self.sent.lock().push(format!("{email}: {text}"));
        Ok(())
    }
}

mod tests {
    use pavane::testing::Harness;

    use super::*;

    const CODE: &str = "correct-horse";

    /// Starts the service, with one customer at this address.
    async fn start_mailer(
        test: &Harness,
        mail: &MailClient,
        email: &'static str,
    ) -> Result<Service> {
        let mail = mail.clone();
        let mailer = test
            .service("mailer", move |service| {
                service.handle(Mailer { mail: mail.clone() })
            })
            .await;
        let register = move |contact: &mut One<Contact>, _: &mut Context| {
            contact.set(Contact {
                email: email.into(),
            });
            Ok(())
        };
        mailer.update("customer-1", register).await?;
        Ok(mailer)
    }

    async fn request_reset(test: &Harness, mailer: &Service) -> Result<()> {
        let reset = ResetRequested {
            customer: "customer-1".into(),
            code: CODE.into(),
        };
        mailer.emit(&reset).await?;
        test.quiet().await;
        Ok(())
    }

    #[tokio::test]
    async fn the_address_is_in_no_event_and_is_not_used_once_erased() -> Result<()> {
        let test = Harness::new();
        let mail = MailClient::default();
        let mailer = start_mailer(&test, &mail, "ada@example.com").await?;

        request_reset(&test, &mailer).await?;
        erase(&mailer, "customer-1").await?;
        request_reset(&test, &mailer).await?;

        assert_eq!(*mail.sent.lock(), ["ada@example.com: correct-horse"]);
        let mut published = String::new();
        for event in test.history() {
            published += &event.payload.body.parse::<serde_json::Value>()?.to_string();
        }
        assert!(!published.contains("ada@example.com"), "{published}");
        assert!(published.contains(CODE), "the stream holds secret fields");
        Ok(())
    }

    #[tokio::test]
    async fn a_secret_field_is_masked_in_a_handlers_error() -> Result<()> {
        let test = Harness::new();
        let mailer = start_mailer(&test, &MailClient::default(), "nobody").await?;

        request_reset(&test, &mailer).await?;

        let error = &mailer.parked(1).await?[0].error;
        assert!(error.contains("cannot deliver"), "{error}");
        assert!(!error.contains(CODE), "{error}");
        Ok(())
    }
}
