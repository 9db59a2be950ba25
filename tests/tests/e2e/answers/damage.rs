//! A damaged record is reported, and does no further harm.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_record_says_so_and_one_of_an_unknown_kind_is_left_alone() -> Result<()> {
    let system = System::on_sqlite();
    let (service, _) = spawn_card(system.config()).await;
    service.start::<Sale>("damaged", &Asked).await?;
    let pool = sqlite_pool(&service);
    let damage = "UPDATE pavane_record
        SET value = CAST(replace(value, 'damaged', 'damages') AS BLOB), due = 1
                  WHERE key = CAST('osale' || char(0) || 'damaged' AS BLOB);
                INSERT INTO pavane_record VALUES (CAST('z' AS BLOB), 1, 1, x'07')";
    assert_eq!(
        sqlx::raw_sql(damage).execute(pool).await?.rows_affected(),
        2
    );

    let error = service.status::<Sale>("damaged").await.unwrap_err();
    assert!(
        matches!(&error, Error::Damaged(text) if text.contains("rebuild it from the journal")),
        "{error}"
    );

    let put_off = "SELECT count(*) FROM pavane_record WHERE due > (unixepoch() + 30) * 1000000
                     AND (value = x'07' OR instr(value, CAST('damages' AS BLOB)))";
    let count = async || {
        sqlx::query_scalar::<_, i64>(put_off)
            .fetch_one(pool)
            .await
            .ok()
    };
    eventually("both are put off", async || {
        count().await.filter(|&count| count == 2)
    })
    .await;

    let abort = OperatorCommand::new(
        "test",
        "it is stuck",
        Action::Abort {
            kind: "sale".into(),
            id: "damaged".into(),
        },
    );
    let answers = system
        .operator()
        .await
        .send_commands(&[("card".into(), abort)], Duration::from_secs(30))
        .await?;
    let [CommandOutcome::Refused(text)] = &answers[..] else {
        panic!("it was not refused: {answers:?}");
    };
    assert!(text.contains("rebuild it from the journal"), "{text}");
    Ok(service.stop().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn an_event_for_a_damaged_record_is_parked() -> Result<()> {
    let system = System::on_sqlite();
    let (service, _) = spawn_card(system.config()).await;
    let stock = Service::builder("stock", system.config())
        .handle(Stock)
        .spawn()
        .await?;
    service.start::<Sale>("damaged", &Asked).await?;
    eventually("the stock is held", async || balance(&stock, "held").await).await;

    let pool = sqlite_pool(&stock);
    let damage = "UPDATE pavane_record
        SET value = CAST(replace(value, 'damaged', 'damages') AS BLOB)
        WHERE substr(key, 1, 1) = x'73'";
    assert_eq!(
        sqlx::raw_sql(damage).execute(pool).await?.rows_affected(),
        1
    );

    service
        .cancel::<Sale>("damaged", "it is not wanted")
        .await?;
    let parked = eventually("the verdict is parked", async || {
        stock.parked(1).await.ok()?.pop()
    })
    .await;
    assert!(parked.error.contains("is damaged"), "{}", parked.error);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_entity_never_replaces_the_journals_good_copy() -> Result<()> {
    let system = System::on_sqlite();
    let config = |folder: &str| {
        let mut config = in_folder(&system, folder);
        config.outbox_retention = Duration::from_secs(1);
        config
    };
    let service = bank::spawn(config("first")).await?;
    bank::set_balance(&service, "saver", Some(1234)).await?;
    let pool = sqlite_pool(&service);
    let flip = "UPDATE pavane_record
        SET value = CAST(substr(value, 1, 4) || '9' || substr(value, 6) AS BLOB)
                WHERE key = CAST('ebalance' || char(0) || 'saver' AS BLOB)";
    assert_eq!(sqlx::query(flip).execute(pool).await?.rows_affected(), 1);
    assert!(matches!(
        service.get::<Balance>("saver").await,
        Err(Error::Damaged(_))
    ));

    // After two complete snapshots, the journal would no longer hold the good write. A snapshot is
    // taken at most every 3 s, so this leaves time for two.
    for tick in 0..16 {
        bank::set_balance(&service, "ticks", Some(tick)).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    stop_and_close(service).await;

    let rebuilt = spawn_with_resume_code(config("second"), bank::spawn).await?;
    assert_eq!(balance(&rebuilt, "saver").await, Some(1234));
    Ok(rebuilt.stop().await?)
}
