//! What must hold between the two versions. Most cases run in both orders: `first` is the version
//! that meets the empty store, and `second` the one that finds what it left.

use std::time::{Duration, Instant};

use crate::client::Mode::{AtLeast, Exclusive, Permits, Shared};
use crate::client::{Entry, Reply, Request, TTL};
use crate::site::{Site, Version};

const NO_WAIT: Duration = Duration::ZERO;

pub fn every_mode_excludes_what_it_should(site: &Site, versions: [Version; 2]) {
    let [first, second] = versions.map(|version| site.connect(version));
    for held in [Exclusive, Shared, Permits(1)] {
        first.acquire("key", held);
        second.assert_busy("key", Exclusive, NO_WAIT);
        if !matches!(held, Shared) {
            second.assert_busy("key", Shared, NO_WAIT);
        }
        second.assert_busy("key", Permits(1), NO_WAIT);
        first.release("key");
    }
    for client in [&first, &second] {
        client.acquire("document", Shared);
        client.acquire("pool", Permits(2));
    }
    for client in [&first, &second] {
        client.assert_busy("pool", Permits(2), NO_WAIT);
    }
}

pub fn a_renewed_hold_lasts_until_its_release(site: &Site, versions: [Version; 2]) {
    let [first, second] = versions.map(|version| site.connect(version));
    first.acquire("key", Exclusive);
    second.assert_busy("key", Exclusive, TTL + Duration::from_millis(500));
    first.release("key");
    second.acquire("key", Exclusive);
}

pub fn tokens_rise_across_both(site: &Site, versions: [Version; 2]) {
    let (mut clients, mut tokens) = (Vec::new(), vec![0]);
    // Each client draws tokens before the next one connects, and then all do.
    for version in [versions, versions].concat() {
        clients.push(site.connect(version));
        for client in clients.iter().rev() {
            tokens.push(client.acquire("key", Exclusive));
            client.release("key");
        }
    }
    assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
}

pub fn contending_clients_take_turns_and_lose_no_write(site: &Site, versions: [Version; 2]) {
    let clients = versions.map(|version| site.connect(version));
    let file = site.folder.write("entries.json", "[]");
    for client in &clients {
        let file = file.clone().into();
        let hand_overs = 12;
        client.send(Request::Append { file, hand_overs });
    }
    let appended = clients.iter().map(|client| match client.reply() {
        Reply::Appended { entries } => entries,
        reply => panic!("{reply:?}"),
    });
    let appended: usize = appended.sum();
    let entries: Vec<Entry> = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(entries.len(), appended);
    let tokens_rise = entries.is_sorted_by(|a, b| a.token < b.token);
    assert!(tokens_rise, "{entries:?}");
}

pub fn a_minimum_hold_outlives_its_process(site: &Site, [first, second]: [Version; 2]) {
    let nightly = AtLeast(Duration::from_secs(3600));
    let first = site.connect(first);
    first.acquire("job", nightly);
    first.release("job");
    drop(first);

    let second = site.connect(second);
    second.assert_busy("job", nightly, NO_WAIT);
    second.assert_busy("job", Exclusive, NO_WAIT);
    second.acquire("another job", nightly);
}

pub fn a_commit_fences_the_other_versions_stale_holder(site: &Site, versions: [Version; 2]) {
    let [first, second] = versions.map(|version| site.connect(version));
    second.acquire("key", Exclusive);
    second.release("key");
    let turns = [(&first, &second), (&second, &first), (&first, &second)];
    for (count, (holder, stale)) in (1..).zip(turns) {
        holder.acquire("key", Exclusive);
        assert_eq!(holder.fenced_update("key"), Reply::Committed { count });
        holder.release("key");
        assert_eq!(stale.fenced_update("key"), Reply::Fenced, "turn {count}");
    }
}

pub fn a_lock_delay_keeps_the_released_client_out(site: &Site) {
    let [released, current] =
        [Version::Released, Version::Current].map(|version| site.connect(version));
    let start = Instant::now();
    assert_eq!(current.ask(Request::Cancel("key".into())), Reply::Done);
    released.acquire("key", Exclusive);
    assert!(
        start.elapsed() >= Duration::from_secs(3),
        "{:?}",
        start.elapsed()
    );
}
