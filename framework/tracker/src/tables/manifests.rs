//! `tracker_service`: what each service last said that it handles.

use pavane::Error;
use pavane::protocol::{Manifest, Name, Timestamp};

use crate::db::{Db, Value};
use crate::flows::Manifests;

/// Stores a service's manifest, unless the table has one that was announced later.
pub async fn save(
    db: &mut Db<'_>,
    service: &Name,
    announced: Timestamp,
    manifest: Manifest,
) -> Result<(), Error> {
    let row = [
        service.as_bytes().to_vec().into(),
        announced.micros().into(),
        Value::blob(manifest),
    ];
    db.statement("INSERT INTO tracker_service VALUES ")
        .bind_rows([row])
        .push(
            " ON CONFLICT (name) DO UPDATE SET time = excluded.time, manifest = excluded.manifest",
        )
        .push(" WHERE excluded.time >= tracker_service.time")
        .execute()
        .await
}

pub async fn all(db: &mut Db<'_>) -> Result<Manifests, Error> {
    let rows = db
        .statement("SELECT name, manifest FROM tracker_service")
        .fetch_all()
        .await?;

    let mut manifests = Manifests::new();
    for row in rows {
        let service = Name::from_utf8_lossy(row.get("name")?);
        manifests.insert(service, row.decode("manifest")?);
    }
    Ok(manifests)
}
