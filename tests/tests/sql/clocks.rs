//! Only the database's clock counts.

use std::time::{Duration, Instant, SystemTime};

use lock_runtime::store::{Dialect, Mode};

use crate::fixture::{
    Bare, Db, HOUR, acquire, child_input, connect, is_busy, run_as_child, skewed, take, token,
};

const LEASE: Duration = Duration::from_secs(2);

#[tokio::test]
async fn a_wrong_clock_or_time_zone_changes_no_lease() {
    if let Some(role) = child_input() {
        return skewed_client(&role).await;
    }
    for db in [Db::postgres(), Db::mysql()] {
        let in_zone = |zone: &str| match db.dialect() {
            Dialect::Postgres => format!("{}?options=-c%20TimeZone%3D{zone}", db.url),
            _ => format!("{}?timezone={zone}", db.url),
        };
        let (east, west) = (in_zone("%2B09:00"), in_zone("-08:00"));
        for (skew, ours, theirs) in [("+3m", &east, &west), ("-3m", &west, &east)] {
            let holder = Bare::open(ours).await;
            // A clock that is three minutes ahead would take this lease for over.
            token(
                holder
                    .ask("held", acquire(Mode::Exclusive, HOUR / 30))
                    .await,
            );
            let started = Instant::now();
            token(holder.ask("ending", acquire(Mode::Exclusive, LEASE)).await);
            run_as_child(&mut skewed(skew), &format!("{} {theirs}", unix_time()));
            assert!(started.elapsed() >= LEASE);
            db.sql("DELETE FROM lock_leases").await;
        }
    }
}

async fn skewed_client(role: &str) {
    let (time, url) = role.split_once(' ').unwrap();
    assert!(
        unix_time().abs_diff(time.parse().unwrap()) > 120,
        "the clock is right"
    );
    let locks = connect(url).await.unwrap();
    assert!(is_busy(&locks, "held").await);
    take(&locks, "ending").await;
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}
