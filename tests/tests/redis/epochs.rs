//! Sentinels that disagree. They are of two groups, so they never hear of each other.

use std::time::Duration;

use lock_runtime::Locks;
use lock_tests::{Direction, Fault, Proxy, Redis, Sentinel, Settings, eventually};

use crate::support::*;

const SLOW: Fault = Fault::Delay(Direction::Replies, Duration::from_millis(600));

fn group(epoch: u64) -> Sentinel {
    let epoch = format!("{} {epoch}", Sentinel::SERVICE);
    let settings = Settings::new().set("sentinel config-epoch", epoch);
    Sentinel::with(0, Settings::new(), settings)
}

/// One of the group's Sentinels, and the primary that it names.
fn pair(group: &Sentinel) -> (&Redis, &Redis) {
    (&group.sentinels()[0], group.primary())
}

async fn connect_through(ports: [u16; 2]) -> Locks {
    let hosts = ports.map(|port| format!("127.0.0.1:{port}")).join(",");
    let url = format!("redis+sentinel://{hosts}/{}", Sentinel::SERVICE);
    connect(&with_short_pause(&url)).await
}

async fn grants_on(locks: &Locks, primary: &Redis) -> bool {
    let guard = hold(locks, "seat").await;
    let is_there = primary.call(&["EXISTS", "lock:seat"]);
    let _ = guard.release().await;
    is_there
}

#[tokio::test]
async fn a_sentinel_that_missed_the_failover_does_not_lead_back() {
    let groups = [group(1), group(2)];
    let [(behind, old), (ahead, new)] = groups.each_ref().map(pair);
    let proxy = Proxy::new([behind.port()]);
    let locks = connect_through([proxy.port(), ahead.port()]).await;
    ahead.kill();
    for _ in 0..3 {
        let before = proxy.bytes(Direction::Replies);
        eventually("it answers again", async || {
            proxy.bytes(Direction::Replies) > before
        })
        .await;
        assert!(grants_on(&locks, new).await);
    }
    assert_eq!(calls(old, "evalsha"), 0);
}

#[tokio::test]
async fn a_slow_sentinel_is_heard() {
    let groups = [group(1), group(2)];
    let [(behind, old), (ahead, new)] = groups.each_ref().map(pair);
    let proxy = Proxy::new([ahead.port()]);
    proxy.inject(Fault::Cut);
    let locks = connect_through([behind.port(), proxy.port()]).await;
    assert!(grants_on(&locks, old).await);
    ahead.freeze();
    proxy.heal();
    proxy.inject(SLOW);
    ahead.thaw();
    eventually("it moves", async || grants_on(&locks, new).await).await;
}

#[tokio::test]
async fn a_new_client_does_not_go_by_the_fastest_sentinel() {
    let groups = [group(1), group(2)];
    let [(behind, old), (ahead, new)] = groups.each_ref().map(pair);
    let proxy = Proxy::new([ahead.port()]);
    proxy.inject(SLOW);
    let locks = connect_through([behind.port(), proxy.port()]).await;
    assert!(grants_on(&locks, new).await);
    assert_eq!(calls(old, "script|load"), 0);
}

#[tokio::test]
async fn a_group_that_is_set_up_anew_is_followed() {
    let (group, new) = (group(7), &Redis::start());
    let locks = connect(&with_short_pause(&group.url())).await;
    assert!(grants_on(&locks, group.primary()).await);
    let (name, port) = (Sentinel::SERVICE, new.port().to_string());
    for member in group.sentinels() {
        member.call::<()>(&["SENTINEL", "REMOVE", name]);
    }
    for member in group.sentinels() {
        member.call::<()>(&["SENTINEL", "MONITOR", name, "127.0.0.1", &port, "2"]);
    }
    eventually("it moves", async || grants_on(&locks, new).await).await;
}
