//! Secret fields are marked wherever they are nested, and no error quotes them.

use std::collections::BTreeMap;

use pavane::Payload;
use pavane::protocol::{Envelope, EventId, Json};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fixtures::*;

const PAN: &str = "4000731942865013";

#[derive(Event, Serialize, Deserialize)]
#[event("card")]
#[serde(rename = "PaymentCard", rename_all = "camelCase")]
struct Card {
    #[event(secret)]
    #[serde(alias = "pan")]
    card_number: String,
    brand: String,
}

fn card() -> Card {
    Card {
        card_number: PAN.into(),
        brand: "visa".into(),
    }
}

/// An event that marks nothing itself.
#[derive(Serialize, Deserialize)]
struct Outer<T> {
    inner: T,
}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Event for Outer<T> {
    const NAME: &'static str = "outer";
}

#[tokio::test]
async fn a_secret_field_is_marked_however_its_type_is_nested() -> Result<()> {
    #[derive(Serialize, Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        card: Card,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Method {
        Card(Card),
    }

    let test = Harness::new();
    let service = test.service("wallet", |service| service).await;
    service.emit(&Outer { inner: card() }).await?;
    service
        .emit(&Outer {
            inner: Outer {
                inner: vec![Some(Box::new(card()))],
            },
        })
        .await?;
    service
        .emit(&Outer {
            inner: BTreeMap::from([(1, (2, card()))]),
        })
        .await?;
    service
        .emit(&Outer {
            inner: Flattened { card: card() },
        })
        .await?;
    service
        .emit(&Outer {
            inner: Method::Card(card()),
        })
        .await?;
    service
        .emit(&Outer {
            inner: serde_json::to_value(card())?,
        })
        .await?;
    test.quiet().await;
    let published: Vec<_> = test
        .history()
        .into_iter()
        .filter(|event| event.payload.name == "outer")
        .collect();
    assert_eq!(published.len(), 6);

    for mut event in published {
        event.payload.mask();
        let shown = str::from_utf8(&event.payload.body.0)?;
        assert!(shown.contains("visa"), "{shown}");
        assert!(!shown.contains(PAN), "{shown}");
    }
    Ok(())
}

#[tokio::test]
async fn a_field_of_the_same_name_in_another_struct_is_not_secret() -> Result<()> {
    #[derive(Serialize, Deserialize)]
    struct Loyalty {
        card_number: u32,
    }

    let test = Harness::new();
    let service = test.service("wallet", |service| service).await;
    let id = service
        .emit(&Outer {
            inner: Loyalty { card_number: 7 },
        })
        .await?;
    test.quiet().await;
    let published = test.history().into_iter().find(|event| event.id == id);
    assert_eq!(published.unwrap().payload.fields, "");
    Ok(())
}

#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
struct Code(String);

impl TryFrom<String> for Code {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Err(format!("{text} is no code"))
    }
}

#[derive(Event, Serialize, Deserialize)]
#[event("checked")]
struct Checked {
    card: Option<Card>,
    code: Option<Code>,
    cents: Option<u32>,
}

struct Checker;

#[pavane::handlers]
impl Checker {
    #[on]
    fn check(
        &self,
        checked: &Checked,
        #[key(&checked.card.as_ref().unwrap().card_number)] uses: &mut One<Count>,
    ) -> Result<()> {
        uses.existing()?;
        Ok(())
    }
}

/// The error with which another service's event is parked.
async fn error_for(marked_fields: &str, body: Value) -> String {
    let test = Harness::new();
    let service = test
        .service("checker", |service| service.handle(Checker))
        .await;
    test.quiet().await;
    let payload = Payload {
        fields: marked_fields.into(),
        ..Payload::new("checked", Json::of(&body).unwrap())
    };
    let now = test.history().last().unwrap().time;
    test.deliver(&Envelope::new(
        EventId::derived("other", b"1"),
        "other".into(),
        now,
        payload,
    ))
    .await;
    test.quiet().await;
    service.parked(1).await.unwrap().remove(0).error
}

#[tokio::test]
async fn an_error_names_the_place_of_a_wrong_secret_but_not_its_value() {
    let error = error_for(
        "",
        json!({ "card": { "pan": PAN.parse::<u64>().unwrap(), "brand": "visa" } }),
    )
    .await;
    assert!(
        error.contains("in `card.pan`, invalid type, expected a string"),
        "{error}"
    );
    assert!(!error.contains(PAN), "{error}");
}

#[tokio::test]
async fn a_types_own_message_is_withheld_for_a_field_that_the_sender_marked() {
    let error = error_for("!code", json!({ "code": PAN })).await;
    assert!(
        error.contains("`checked` cannot be read: in `code`"),
        "{error}"
    );
    assert!(!error.contains(PAN), "{error}");
}

#[tokio::test]
async fn an_error_quotes_the_wrong_value_of_an_event_without_secrets() {
    let error = error_for("", json!({ "cents": "five" })).await;
    assert!(
        error.contains(r#"in `cents`, invalid type: string "five""#),
        "{error}"
    );
}

#[tokio::test]
async fn a_handlers_failure_does_not_quote_a_secret_that_it_used_as_a_key() {
    let error = error_for("!card_number", json!({ "card": card() })).await;
    assert_eq!(error, r#"there is no count "•••""#);
}

#[derive(Serialize, Deserialize, Entity)]
#[entity("statement")]
struct Statement {
    text: String,
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("printed")]
struct Printed {}

saga! {
    Printing {
        Print: Card => Printed;
    }
}

struct Printer;

#[pavane::handlers]
impl Printer {
    #[step(Printing::Print, compensate = keep)]
    fn print(&self, _card: &Card, #[key] statement: &mut One<Statement>) -> Outcome<Printed> {
        let text = "x".repeat(5 << 20);
        statement.set(Statement { text });
        Ok(Printed {})
    }
}

#[tokio::test]
async fn a_start_that_is_too_large_is_refused_also_if_its_request_has_a_secret() {
    let test = Harness::new();
    let service = test
        .service("printer", |service| service.handle(Printer))
        .await;

    let started = service.start::<Printing>("1", &card()).await;

    assert!(matches!(started, Err(pavane::Error::TooLarge { .. })));
}
