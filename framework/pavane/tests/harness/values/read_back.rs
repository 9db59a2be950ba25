//! Nothing is committed that would be read back as something else.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;

use pavane::Error;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fixtures::*;

trait Sample: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static> Sample
    for T
{
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Holder<T> {
    inner: T,
}

impl<T: Sample> Entity for Holder<T> {
    const NAME: &'static str = "holder";
}

impl<T: Sample> Event for Holder<T> {
    const NAME: &'static str = "holder";
}

async fn store<T: Sample>(service: &Service, key: &str, value: &T) -> Result<(), Error> {
    let value = value.clone();
    let set = move |entity: &mut One<Holder<T>>, _: &mut Context| {
        entity.set(Holder {
            inner: value.clone(),
        });
        Ok(())
    };
    service.update(key, set).await?;
    Ok(())
}

/// The value is refused as an entity, as an event and as an answer, with an error that holds
/// `cause`.
async fn assert_refused<T: Sample>(service: &Service, value: T, cause: &str) {
    let answer = value.clone();
    let count_and_answer = move |count: &mut One<Count>, _: &mut Context| {
        count.set(Count(1));
        Ok(Holder {
            inner: answer.clone(),
        })
    };
    let errors = [
        store(service, "refused", &value).await.err(),
        service
            .emit(&Holder {
                inner: value.clone(),
            })
            .await
            .err(),
        service.update("refused", count_and_answer).await.err(),
    ];
    for error in errors {
        assert!(
            matches!(&error, Some(Error::Invalid(text)) if text.contains(cause)),
            "{value:?}: {error:?}"
        );
    }
    assert_eq!(service.get::<Holder<T>>("refused").await, Ok(None));
    assert_eq!(count(service, "refused").await, 0);
}

async fn assert_kept<T: Sample>(service: &Service, value: T) {
    let key = std::any::type_name::<T>().rsplit("::").next().unwrap();
    store(service, key, &value).await.unwrap();
    let stored = service.get::<Holder<T>>(key).await.unwrap().unwrap();
    assert_eq!(stored.value.inner, value);
}

async fn start_service() -> (Harness, Service) {
    let test = Harness::new();
    let service = test
        .service("values", |service| service.handle(Meter))
        .await;
    (test, service)
}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("driven")]
struct Driven {
    km: f64,
    hours: f64,
}

#[derive(Debug, Entity, Event, Serialize, Deserialize)]
#[entity("speed")]
#[event("speed")]
pub struct Speed(f64);

saga! { Race { Enter: Speed => Placed; } }

struct Meter;

#[pavane::handlers]
impl Meter {
    #[on]
    fn measure(&self, driven: &Driven, #[key("car")] speed: &mut One<Speed>) {
        speed.set(Speed(driven.km / driven.hours));
    }

    #[step(Race::Enter, compensate = none)]
    fn enter(&self) -> Outcome<Placed> {
        Ok(Placed::default())
    }
}

#[tokio::test]
async fn a_number_that_json_lacks_is_refused_wherever_it_lies() {
    let (test, service) = start_service().await;
    let cause = "in `inner`, a number is NaN or infinite";
    assert_refused(&service, f64::NAN, cause).await;
    assert_refused(&service, Some(f32::INFINITY), cause).await;
    assert_refused(
        &service,
        vec![BTreeMap::from([(1, Some(f64::NEG_INFINITY))])],
        cause,
    )
    .await;

    let started = service.start::<Race>("r", &Speed(f64::NAN)).await;
    assert!(matches!(started, Err(Error::Invalid(_))));

    let publish = |_: &mut One<Count>, cx: &mut Context| {
        cx.publish("theirs.speed", &f64::NAN);
        Ok(())
    };
    assert!(matches!(
        service.update("c", publish).await,
        Err(Error::Invalid(_))
    ));

    test.quiet().await;
    assert!(
        test.history()
            .iter()
            .all(|event| event.topic().is_internal())
    );
}

#[tokio::test]
async fn a_handler_that_computes_infinity_is_parked_and_its_entity_stays_readable() -> Result<()> {
    let (test, service) = start_service().await;
    for hours in [2.0, 0.0] {
        service.emit(&Driven { km: 90.0, hours }).await?;
        test.quiet().await;
    }
    let speed = service.get::<Speed>("car").await?;
    assert_eq!(speed.map(|speed| speed.value.0), Some(45.0));

    let parked = service.parked(1).await?;
    assert!(parked[0].error.contains("NaN or infinite"));
    Ok(())
}

#[tokio::test]
async fn a_value_that_would_come_back_as_another_is_refused() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Payment {
        Plain { cents: u32 },
        Tipped { cents: u32, tip: u32 },
    }

    let (_test, service) = start_service().await;
    let cause = "another value in `inner`";
    assert_refused(&service, Some(None::<u32>), cause).await;
    assert_refused(&service, vec![Some(())], cause).await;
    assert_refused(&service, Some(Value::Null), cause).await;
    assert_refused(
        &service,
        Payment::Tipped { cents: 5, tip: 1 },
        "another value in `tip`",
    )
    .await;
    assert_kept(&service, Payment::Plain { cents: 5 }).await;
}

fn nested(depth: usize) -> Value {
    let mut value = json!(1);
    for _ in 0..depth {
        value = json!([value]);
    }
    value
}

#[tokio::test]
async fn a_value_that_could_not_be_read_is_refused() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Tags {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        tags: Vec<String>,
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Seats {
        ByRow { rows: BTreeMap<u32, u32> },
    }

    let (_test, service) = start_service().await;
    assert_refused(&service, Tags { tags: Vec::new() }, "missing field `tags`").await;
    assert_refused(
        &service,
        Seats::ByRow {
            rows: [(1, 2)].into(),
        },
        "could not be read back",
    )
    .await;
    assert_refused(
        &service,
        BTreeMap::from([((1, 2), 3)]),
        "key must be a string",
    )
    .await;
    assert_refused(&service, nested(127), "recursion limit").await;
    assert_refused(&service, nested(300), "nested deeper").await;
    assert_kept(&service, nested(126)).await;
}

#[tokio::test]
async fn every_finite_float_comes_back_exactly() {
    let (_test, service) = start_service().await;
    let mut random = fastrand::Rng::with_seed(14);
    let doubles = (0..5000)
        .map(|_| f64::from_bits(random.u64(..)))
        .filter(|number| number.is_finite());
    assert_kept(&service, doubles.collect::<Vec<_>>()).await;

    let singles = (0..5000)
        .map(|_| f32::from_bits(random.u32(..)))
        .filter(|number| number.is_finite());
    assert_kept(&service, singles.collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn unordered_and_wide_values_are_kept() {
    /// A set that serde cannot tell from a list.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Hidden(#[serde(serialize_with = "as_list")] HashSet<u32>);

    fn as_list<S: serde::Serializer>(set: &HashSet<u32>, to: S) -> Result<S::Ok, S::Error> {
        let list: Vec<&u32> = set.iter().collect();
        list.serialize(to)
    }

    let (_test, service) = start_service().await;
    let sets: HashMap<u32, HashSet<u32>> = (0..30).map(|key| (key, (0..key).collect())).collect();
    assert_kept(&service, sets).await;
    assert_kept(&service, Hidden((0..30).collect())).await;
    assert_kept(&service, (u128::MAX, i128::MIN, 'é', Some(Some(0)))).await;
}

#[tokio::test]
async fn fields_that_are_skipped_or_written_anew_on_purpose_are_accepted() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Invoice {
        #[serde(skip)]
        cache: u32,
        #[serde(skip_deserializing)]
        total: u32,
    }

    /// Like a value that is encrypted with a new nonce each time.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Sealed(#[serde(serialize_with = "with_nonce")] (u32, u64));

    fn with_nonce<S: serde::Serializer>(sealed: &(u32, u64), to: S) -> Result<S::Ok, S::Error> {
        (sealed.0, fastrand::u64(..)).serialize(to)
    }

    let (_test, service) = start_service().await;
    assert_eq!(
        store(&service, "invoice", &Invoice { cache: 1, total: 2 }).await,
        Ok(())
    );
    assert_eq!(store(&service, "sealed", &Sealed((7, 0))).await, Ok(()));
}
