//! Reads and checks the lock's options.

use std::time::Duration;

use proc_macro2::{Ident, TokenStream};
use syn::{Expr, Lit, Result};

use super::keys::Keys;
use crate::arguments::{self, Argument};
use crate::duration::{Bounds, DurationValue};
use crate::options::{Examples, Options, Setting, literal};

const OPTIONS: Examples = &[
    r#"key = "seat:{id}""#,
    r#"keys = ["account:{from}", "account:{to}"]"#,
    r#"backend = "redis""#,
    r#"ttl = "5s""#,
    "renew",
    r#"wait = "2s""#,
    "shared",
    "permits = 8",
    r#"hold_at_most = "10m""#,
    r#"hold_at_least = "1m""#,
    r#"lock_delay = "3s""#,
    r#"on_lost = "finish""#,
    "bind = lease",
    "locks = self.locks",
];

const CONTRADICTIONS: [(&str, &str, &str); 5] = [
    ("key", "keys", "list every key in `keys`"),
    (
        "shared",
        "permits",
        "keep `shared` for any number of readers, or `permits` for a limit",
    ),
    ("hold_at_least", "keys", "a minimum hold takes one `key`"),
    (
        "hold_at_least",
        "shared",
        "a minimum hold is exclusive, so remove one",
    ),
    (
        "hold_at_least",
        "permits",
        "a minimum hold is exclusive, so remove one",
    ),
];

// The runtime has the same limits, for values that are not literals. `tests/tests/forms/limits.rs`
// holds the two equal.
const TTL: Bounds = Bounds {
    least: Duration::from_millis(100),
    most: Duration::from_hours(30 * 24),
    description: "from 100 ms to 30 days",
};

const LONGEST_HOLD: Bounds = Bounds {
    least: TTL.least,
    most: Duration::MAX,
    description: "100 ms or more",
};

const MINIMUM_HOLD: Bounds = Bounds {
    least: Duration::ZERO,
    most: Duration::from_hours(366 * 24),
    description: "at most 366 days",
};

pub struct Lock {
    pub keys: Keys,
    pub backend: Option<Expr>,
    pub ttl: Option<DurationValue>,
    pub renew: bool,
    pub wait: Option<Wait>,
    pub shared: bool,
    pub permits: Option<TokenStream>,
    pub hold_at_most: Option<DurationValue>,
    pub hold_at_least: Option<DurationValue>,
    pub lock_delay: Option<DurationValue>,
    pub on_lost: OnLost,
    pub bind: Option<Ident>,
    pub locks: Option<Expr>,
    /// The tokens of every value, for finding the arguments that they use.
    pub values: TokenStream,
}

pub enum Wait {
    For(DurationValue),
    Forever,
}

pub enum OnLost {
    Cancel,
    Finish,
}

impl Lock {
    pub fn parse(tokens: TokenStream, arguments: &[Argument]) -> Result<Self> {
        let options = Options::parse(tokens, OPTIONS)?;
        for (one, other, fix) in CONTRADICTIONS {
            options.exclude(one, other, fix)?;
        }
        let hold_at_most = options.read("hold_at_most", |s| LONGEST_HOLD.read(s))?;
        let lock = Self {
            keys: Keys::parse(&options, arguments)?,
            backend: options.read("backend", backend)?,
            ttl: options.read("ttl", |setting| TTL.read(setting))?,
            renew: options.flag("renew")?,
            wait: options.read("wait", wait)?,
            shared: options.flag("shared")?,
            permits: options.read("permits", Setting::count)?,
            hold_at_least: options
                .read("hold_at_least", |s| minimum_hold(s, hold_at_most.as_ref()))?,
            hold_at_most,
            lock_delay: options.read("lock_delay", |setting| Bounds::ANY.read(setting))?,
            on_lost: options.read("on_lost", on_lost)?.unwrap_or(OnLost::Cancel),
            bind: options.read("bind", Setting::binding)?,
            locks: options.read("locks", locks)?,
            values: options.values(),
        };
        if let Some(name) = &lock.bind {
            arguments::check_unshadowed(arguments, name)?;
        }
        Ok(lock)
    }
}

fn backend(setting: &Setting) -> Result<Expr> {
    const EXPECTED: &str = "the name of a configured backend";
    match setting
        .text_or_expression(EXPECTED)?
        .map(|name| name.value())
    {
        Some(name) if name.is_empty() || name.contains("://") => Err(setting.expected(EXPECTED)),
        _ => setting.value().cloned(),
    }
}

fn wait(setting: &Setting) -> Result<Wait> {
    match literal(setting.value()?) {
        Some(Lit::Str(text)) if text.value() == "forever" => Ok(Wait::Forever),
        _ => Bounds::ANY.read(setting).map(Wait::For),
    }
}

fn minimum_hold(setting: &Setting, at_most: Option<&DurationValue>) -> Result<DurationValue> {
    match (MINIMUM_HOLD.read(setting)?, at_most) {
        (DurationValue::Literal(least), Some(DurationValue::Literal(most))) if least > *most => {
            Err(setting.error("`hold_at_least` is longer than `hold_at_most`; shorten it, or raise `hold_at_most`"))
        }
        (least, _) => Ok(least),
    }
}

fn on_lost(setting: &Setting) -> Result<OnLost> {
    const EXPECTED: &str = r#""cancel" or "finish""#;
    match setting.text(EXPECTED)?.as_str() {
        "cancel" => Ok(OnLost::Cancel),
        "finish" => Ok(OnLost::Finish),
        _ => Err(setting.expected(EXPECTED)),
    }
}

fn locks(setting: &Setting) -> Result<Expr> {
    match literal(setting.value()?) {
        Some(_) => Err(setting.expected("an expression of type `Locks`, without quotes")),
        None => setting.value().cloned(),
    }
}
