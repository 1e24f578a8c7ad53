//! Runs the buying processes, and reports on them.

use std::process::Stdio;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::shop::{Books, Scheme};
use crate::{Result, Urls};

pub const PROCESSES: usize = 4;

/// Less than the buyers want.
pub const STOCK: i64 = 400;

pub struct Sale {
    pub scheme: Scheme,
    pub books: Books,
    pub timings: Timings,
}

pub struct Timings {
    retries: u64,
    /// Shortest first.
    calls: Vec<Duration>,
    elapsed: Duration,
}

pub async fn run(scheme: Scheme, product: i64, urls: &Urls) -> Result<Timings> {
    let (mut processes, mut outputs) = (Vec::new(), Vec::new());
    for _ in 0..PROCESSES {
        let mut process = Command::new(std::env::current_exe()?)
            .args([
                "--scheme",
                &scheme.to_string(),
                "--product",
                &product.to_string(),
            ])
            .env("INVENTORY_DATABASE", &urls.database)
            .env("INVENTORY_LOCKS", &urls.locks)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut output = BufReader::new(process.stdout.take().expect("it is piped")).lines();
        output
            .next_line()
            .await?
            .ok_or("a buying process did not start")?;
        processes.push(process);
        outputs.push(output);
    }

    let started = Instant::now();
    processes
        .iter_mut()
        .for_each(|process| process.stdin = None);
    let (mut retries, mut calls) = (0, Vec::new());
    for mut output in outputs {
        let line = output.next_line().await?.ok_or("a buying process failed")?;
        let (retried, times) = line
            .split_once(' ')
            .ok_or("a buying process made no call")?;
        retries += retried.parse::<u64>()?;
        for time in times.split(' ') {
            calls.push(Duration::from_micros(time.parse()?));
        }
    }
    let elapsed = started.elapsed();
    for mut process in processes {
        process.wait().await?;
    }
    calls.sort_unstable();
    Ok(Timings {
        retries,
        calls,
        elapsed,
    })
}

/// Prints the table, and fails if a safe scheme's books are wrong.
pub fn report(sales: &[Sale]) -> Result<()> {
    println!("\n{STOCK} units in stock");
    println!("scheme             sold  oversold  left  retries  calls/s     p99");
    for Sale {
        scheme,
        books,
        timings,
    } in sales
    {
        let Books { sold, left } = books;
        let Timings {
            retries,
            calls,
            elapsed,
        } = timings;
        let oversold = (sold - STOCK).max(0);
        let rate = calls.len() as f64 / elapsed.as_secs_f64();
        let p99 = calls[calls.len() * 99 / 100].as_millis();
        println!(
            "{scheme:<17} {sold:>5} {oversold:>9} {left:>5} {retries:>8} {rate:>8.0} {p99:>4} ms"
        );
    }

    let is_wrong = |sale: &&Sale| (sale.books.sold, sale.books.left) != (STOCK, 0);
    match sales
        .iter()
        .filter(|sale| sale.scheme.is_safe())
        .find(is_wrong)
    {
        Some(sale) => Err(format!("{} did not sell exactly its stock", sale.scheme).into()),
        None => {
            println!("\nEvery safe scheme sold exactly its stock.");
            Ok(())
        }
    }
}
