//! Four processes buy from one stock under each of eight schemes. `shop.rs` has the schemes.
//!
//! ```text
//! cargo run --example inventory          # SQLite, in a temporary folder
//! cargo run --example inventory -- postgres://app@127.0.0.1/shop redis://127.0.0.1
//! ```
//!
//! It creates the tables `example_stock` and `example_purchases`, and removes its rows afterwards.

mod buyers;
mod sale;
mod shop;

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use lock_runtime::Locks;
use lock_runtime::store::Dialect;
use lock_runtime::update::{Record, Storable};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{Connection, Executor, MySql, Postgres, Sqlite};

use crate::shop::{Database, Purchase, Scheme, Shop, Stock};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Compares eight ways to sell from one stock.
#[derive(Parser)]
struct Arguments {
    /// The database that keeps the stock [default: SQLite, in a temporary folder]
    #[arg(env = "INVENTORY_DATABASE", hide_env = true)]
    database: Option<String>,
    /// The store that keeps the locks [default: SQLite, in a temporary folder]
    #[arg(env = "INVENTORY_LOCKS", hide_env = true)]
    locks: Option<String>,
    /// Be one of the buying processes.
    #[arg(long, hide = true, requires = "product")]
    scheme: Option<Scheme>,
    #[arg(long, hide = true)]
    product: Option<i64>,
}

struct Urls {
    database: String,
    locks: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: Arguments) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = |name| format!("sqlite://{}/{name}", folder.path().display());
    let urls = Urls {
        database: arguments.database.unwrap_or_else(|| file("shop.db")),
        locks: arguments.locks.unwrap_or_else(|| file("locks.db")),
    };
    let locks = Locks::builder().backend("main", &urls.locks);
    locks.namespace("inventory:").install().await?;

    let task = arguments.scheme.zip(arguments.product);
    let url = &urls.database;
    match url.split(':').next().unwrap_or_default().parse()? {
        Dialect::Postgres => run_on::<Postgres>(url.parse()?, &urls, task).await,
        Dialect::MySql => run_on::<MySql>(url.parse()?, &urls, task).await,
        _ => {
            let options = url.parse::<SqliteConnectOptions>()?.create_if_missing(true);
            run_on::<Sqlite>(options.journal_mode(SqliteJournalMode::Wal), &urls, task).await
        }
    }
}

async fn run_on<DB: Database>(
    options: <DB::Connection as Connection>::Options,
    urls: &Urls,
    task: Option<(Scheme, i64)>,
) -> Result<()>
where
    Stock: Record<DB, Id = i64>,
    Purchase: Storable<DB>,
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let shop = Shop::<DB>::connect(options).await?;
    if let Some((scheme, product)) = task {
        return buyers::run(async || shop.buy(scheme, product).await, || shop.retries()).await;
    }

    shop.create_tables().await?;
    let mut sales = Vec::new();
    for scheme in <Scheme as clap::ValueEnum>::value_variants()
        .iter()
        .copied()
    {
        println!(
            "{} buyers are at work: {scheme}",
            sale::PROCESSES * buyers::PER_PROCESS
        );
        let product = shop.add_product(sale::STOCK).await?;
        let timings = sale::run(scheme, product, urls).await;
        let books = shop.remove_product(product).await?;
        sales.push(sale::Sale {
            scheme,
            books,
            timings: timings?,
        });
    }
    sale::report(&sales)
}
