//! Passes a large file through a saga by its name.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pavane::prelude::*;

#[derive(Event, Serialize, Deserialize)]
#[event("videos.uploaded")]
pub struct Uploaded {
    file: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("videos.converted")]
pub struct Converted {
    file: String,
}

#[derive(Event, Serialize, Deserialize)]
#[event("review.passed")]
pub struct Passed {}

#[derive(Debug, Event, Serialize, Deserialize)]
#[event("review.blocked")]
pub struct Blocked {}

saga! {
    pub Publish(deadline = "6h") {
        Convert: Uploaded  => Converted;
        Review:  Converted => Passed | Blocked;
    }
}

/// Stores the file first, so that no step can look for it too early.
async fn upload(videos: &Service, bucket: &Bucket, id: &str, bytes: Vec<u8>) -> Result<()> {
    let file = format!("uploads/{id}");
    bucket.put(&file, bytes).await?;
    videos.start::<Publish>(id, &Uploaded { file }).await?;
    Ok(())
}

struct Videos {
    bucket: Bucket,
}

#[pavane::handlers]
impl Videos {
    #[step(Publish::Convert, compensate = delete_output, timeout = "1h", concurrency = 2)]
    async fn convert(&self, upload: &Uploaded, call: &Call) -> Outcome<Converted> {
        // Every attempt writes to the same name, so a retry leaves no second copy.
        let file = format!("converted/{}", call.idempotency_key());
        let original = self.bucket.get(&upload.file).await?;
        self.bucket.put(&file, transcode(original).await).await?;
        Ok(Converted { file })
    }

    async fn delete_output(&self, call: &Call) -> Result<()> {
        let file = format!("converted/{}", call.forward_key());
        self.bucket.delete_if_present(&file).await
    }
}

/// Stands in for the real work.
async fn transcode(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.len() / 2);
    bytes
}

/// Stands in for an object store.
#[derive(Clone, Default)]
struct Bucket {
    files: Arc<Mutex<BTreeMap<String, Vec<u8>>>>,
}

impl Bucket {
    async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.files.lock().insert(name.into(), bytes);
        Ok(())
    }

    async fn get(&self, name: &str) -> Result<Vec<u8>> {
        Ok(self.files.lock().get(name).ok_or("no such file")?.clone())
    }

    async fn delete_if_present(&self, name: &str) -> Result<()> {
        self.files.lock().remove(name);
        Ok(())
    }
}

mod tests {
    use pavane::testing::{Fault, Harness};
    use pavane::{Error, Phase};

    use super::*;

    const SIZE: usize = 8 << 20;

    async fn start_videos(test: &Harness, bucket: &Bucket) -> Service {
        let bucket = bucket.clone();
        test.service("videos", move |service| {
            service.handle(Videos {
                bucket: bucket.clone(),
            })
        })
        .await
    }

    #[tokio::test]
    async fn a_conversion_that_is_repeated_leaves_one_output() -> Result<()> {
        let test = Harness::new();
        let bucket = Bucket::default();
        let videos = start_videos(&test, &bucket).await;
        test.stub(Publish::Review, |_| Ok(Passed {})).await;
        test.inject(Publish::Convert, Phase::Forward, Fault::Repeat(2));

        upload(&videos, &bucket, "v-1", vec![7; SIZE]).await?;

        assert!(test.settled::<Publish>("v-1").await.is_committed());
        let output = &test.events::<Converted>()[0].file;
        assert_eq!(bucket.get(output).await?.len(), SIZE / 2);
        assert_eq!(bucket.files.lock().len(), 2);
        Ok(())
    }

    #[tokio::test]
    async fn an_abort_deletes_the_output_and_keeps_the_upload() -> Result<()> {
        let test = Harness::new();
        let bucket = Bucket::default();
        let videos = start_videos(&test, &bucket).await;
        test.stub(Publish::Review, |_| reject(Blocked {})).await;

        upload(&videos, &bucket, "v-1", vec![7; SIZE]).await?;

        assert!(!test.settled::<Publish>("v-1").await.is_committed());
        assert_eq!(test.events::<Converted>().len(), 1);
        let names: Vec<String> = bucket.files.lock().keys().cloned().collect();
        assert_eq!(names, ["uploads/v-1"]);
        Ok(())
    }

    #[tokio::test]
    async fn a_request_that_holds_the_file_itself_is_refused() {
        let test = Harness::new();
        let videos = start_videos(&test, &Bucket::default()).await;

        let request = Uploaded {
            file: "x".repeat(SIZE),
        };
        let refused = videos.start::<Publish>("v-1", &request).await;

        assert!(matches!(refused, Err(Error::TooLarge { .. })));
    }
}
