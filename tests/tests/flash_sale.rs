//! Two instances of the `flash_sale` example, over real HTTP.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;

use lock_tests::{Process, example, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;

const STOCK: usize = 150;
const BUYERS: usize = 8;
const ORDERS_EACH: usize = 30;

fn start(command: &mut Command) -> (Process, String) {
    let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
    let line = BufReader::new(process.pipes().1)
        .lines()
        .next()
        .unwrap()
        .unwrap();
    (
        process,
        line.strip_prefix("selling on ").unwrap().to_owned(),
    )
}

/// The status, or `None` if the instance is gone.
fn order(instance: &str, item: &str, buyer: &str) -> Option<u16> {
    let request = ureq::put(format!("{instance}/items/{item}/orders/{buyer}"));
    let request = request
        .config()
        .proxy(None)
        .http_status_as_error(false)
        .build();
    request
        .send_empty()
        .ok()
        .map(|response| response.status().as_u16())
}

#[tokio::test]
async fn nothing_is_oversold_when_an_instance_is_killed() {
    let folder = TempDir::new().unwrap();
    let url = |file| format!("sqlite://{}/{file}", folder.path().display());
    let mut command = example("flash_sale");
    command
        .env("LISTEN", "127.0.0.1:0")
        .env("STOCK", STOCK.to_string());
    command.env("DATABASE_URL", url("shop.db"));
    let (mut doomed, doomed_url) = start(&mut command);
    let (mut survivor, survivor_url) = start(&mut command);
    assert_eq!(order(&doomed_url, "pony", "alice"), Some(404));

    let by_alice = |instance| order(instance, "console", "alice");
    assert_eq!(
        [by_alice(&doomed_url), by_alice(&survivor_url)],
        [Some(201), Some(200)]
    );

    let confirmed = Mutex::new(BTreeSet::from(["alice".to_owned()]));
    thread::scope(|scope| {
        for thread in 0..BUYERS {
            let first_choice = [&doomed_url, &survivor_url][thread % 2];
            let (confirmed, survivor_url) = (&confirmed, &survivor_url);
            scope.spawn(move || {
                for buyer in (0..ORDERS_EACH).map(|n| format!("{thread}-{n}")) {
                    let status = order(first_choice, "console", &buyer);
                    match status.or_else(|| order(survivor_url, "console", &buyer)) {
                        Some(200 | 201) => drop(confirmed.lock().unwrap().insert(buyer)),
                        refused => assert_eq!(refused, Some(409)),
                    }
                }
            });
        }
        wait_until("the sale is under way", || {
            confirmed.lock().unwrap().len() >= STOCK / 5
        });
        doomed.kill();
    });

    let mut shop = SqliteConnection::connect(&url("shop.db")).await.unwrap();
    let orders = sqlx::query_scalar("SELECT buyer FROM orders")
        .fetch_all(&mut shop)
        .await;
    let orders = BTreeSet::<String>::from_iter(orders.unwrap());
    assert_eq!(orders, confirmed.into_inner().unwrap());
    assert_eq!(orders.len(), STOCK);
    assert_eq!(by_alice(&survivor_url), Some(200));

    kill(Pid::from_raw(survivor.id().cast_signed()), Signal::SIGTERM).unwrap();
    wait_until("the survivor has shut down", || {
        survivor.exit_status().is_some()
    });
    assert!(survivor.exit_status().unwrap().success());
}
