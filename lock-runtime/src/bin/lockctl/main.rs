//! `lockctl`: see, end and take distributed locks from a shell.

mod failure;
mod fence;
mod job;
mod list;
mod run;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use lock_runtime::Locks;
use lock_runtime::store::Dialect;

use crate::failure::{Failure, NAMESPACE_ADVICE};

const BACKEND: &str = "store";

/// See, end and take distributed locks.
#[derive(Parser)]
#[command(name = "lockctl", version)]
struct Cli {
    #[command(flatten)]
    store: StoreArgs,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
struct StoreArgs {
    /// The store's URL. Other users can see a flag, so put one with a password in the environment
    #[arg(long, global = true, env = "LOCK_URL", hide_env_values = true)]
    url: Option<String>,
    /// The prefix of every key, unless the URL has one
    #[arg(long, global = true, env = "LOCK_NAMESPACE", default_value = "lock:")]
    namespace: String,
}

#[derive(Subcommand)]
enum Command {
    /// Show who holds and who waits
    List {
        /// Only the keys that start with this
        prefix: Option<String>,
        /// Print JSON in place of a table
        #[arg(long)]
        json: bool,
    },
    /// Refuse a holder's renewals; the next one enters when it has stopped or its lease has ended
    Revoke {
        /// The key, without its namespace
        key: String,
    },
    /// Print the SQL that creates the tables, for a role that may not
    Schema {
        /// postgres, mysql, mariadb or sqlite
        dialect: Dialect,
        /// The lease table's name, as in the URL's `table` parameter
        #[arg(long, default_value = Dialect::DEFAULT_TABLE)]
        table: String,
    },
    /// Forget a fence's token, after its lock has moved to another kind of store or a clock was wrong
    ResetFence(fence::ResetArgs),
    /// Run a command while holding a lock
    Run(run::RunArgs),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match execute(Cli::parse()).await {
        Ok(status) => status,
        Err(failure) => failure.report(),
    }
}

async fn execute(Cli { store, command }: Cli) -> Result<ExitCode, Failure> {
    let output = match command {
        Command::Run(args) => return run::run(&store.connect().await?, args).await,
        Command::List { prefix, json } => {
            let locks = store.connect().await?;
            let listed = locks.list(BACKEND, &prefix.unwrap_or_default()).await?;
            if listed.is_empty() && io::stderr().is_terminal() {
                eprintln!("lockctl: no locks found; {NAMESPACE_ADVICE}");
            }
            if json {
                list::json(&listed)
            } else {
                list::table(&listed)?
            }
        }
        Command::Revoke { key } => match store.connect().await?.revoke(BACKEND, &key).await? {
            0 => return Err(Failure::NothingToRevoke(key)),
            holds => format!("revoked {holds} hold(s) of {key:?}\n"),
        },
        Command::ResetFence(args) => fence::reset(args, store.url).await?,
        Command::Schema { dialect, table } => dialect.schema(&table)? + dialect.fence_schema(),
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

impl StoreArgs {
    async fn connect(self) -> Result<Locks, Failure> {
        let url = self.url.ok_or(Failure::NoUrl)?;
        let builder = Locks::builder().backend(BACKEND, url);
        Ok(builder.namespace(self.namespace).connect().await?)
    }
}
