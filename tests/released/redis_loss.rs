//! The released client knows nothing of the pause after Redis has lost its data, and still obeys it.

use std::time::Duration;

use lock_tests::{Deployment, Redis, wait_until};

use crate::client::Mode::Exclusive;
use crate::client::{Reply, Request};
use crate::site::{Site, Version};

#[test]
fn the_pause_after_a_flush_keeps_the_released_client_out() {
    let deployment = Deployment::Redis(Redis::start());
    let Deployment::Redis(redis) = &deployment else {
        unreachable!()
    };
    let site = Site::new(&deployment);
    let [released, current] =
        [Version::Released, Version::Current].map(|version| site.connect(version));
    current.acquire("key", Exclusive);

    redis.call::<()>(&["FLUSHALL"]);
    let counter = format!("{}#fencing-token:main", site.namespace);
    wait_until("the current client has begun the pause", || {
        redis.call::<String>(&["TYPE", &counter]) == "hash"
    });
    let (key, mode, wait) = ("key".to_owned(), Exclusive, Duration::from_secs(1));
    assert_eq!(
        released.ask(Request::Acquire { key, mode, wait }),
        Reply::StoreFailed
    );
}
