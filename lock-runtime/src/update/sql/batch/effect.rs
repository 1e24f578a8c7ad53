//! What a statement of the body's own can see and change, judged by its words.
//!
//! This is no parser. It reads words in strings and comments too, which only errs on the safe side.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect<'a> {
    /// It only adds rows of given values, to the table that this text names. So it cannot see the
    /// deferred saves of other tables, and changes no cached row.
    Insert(&'a str),
    /// It may read or change any row.
    Any,
    /// It may change the transaction itself, as `SET LOCAL` does, which later bodies would inherit.
    Transaction,
}

const ON_ROWS: &[&str] = &[
    "select", "with", "insert", "update", "delete", "replace", "merge", "values",
];

/// With one of these, an insert reads or changes existing rows.
const BEYOND_INSERT: &[&str] = &["select", "table", "update", "replace"];

/// These may stand before a parenthesis in an insert. Any other word there is a function, which may
/// read any table.
const HARMLESS_CALLS: &[&str] = &["values", "conflict", "now", "gen_random_uuid", "uuid"];

impl<'a> Effect<'a> {
    pub fn of(sql: &'a str) -> Self {
        let sql = without_leading_comments(sql)
            .trim_end()
            .trim_end_matches(';');
        let verb = words(sql).next().unwrap_or_default();
        if !is_one_of(verb, ON_ROWS) || sql.contains(';') || has_word(sql, &["set_config"]) {
            return Self::Transaction;
        }
        // The first part ends with the table's name, or with `VALUES`.
        let mut before_parentheses = sql
            .split_inclusive('(')
            .filter_map(|part| part.strip_suffix('('));
        let target = before_parentheses.next().unwrap_or(sql);
        let mut calls =
            before_parentheses.filter_map(|part| part.trim_end().rsplit(is_separator).next());
        let is_plain_insert = is_one_of(verb, &["insert"])
            && !has_word(sql, BEYOND_INSERT)
            && calls.all(|call| call.is_empty() || is_one_of(call, HARMLESS_CALLS));
        if is_plain_insert {
            Self::Insert(target)
        } else {
            Self::Any
        }
    }
}

fn without_leading_comments(mut sql: &str) -> &str {
    loop {
        sql = sql.trim_start();
        let rest = match (sql.strip_prefix("--"), sql.strip_prefix("/* ")) {
            (Some(comment), _) => comment.split_once('\n'),
            (_, Some(comment)) => comment.split_once("*/"),
            _ => None,
        };
        match rest {
            Some((_, rest)) => sql = rest,
            None => return sql,
        }
    }
}

/// A closing quote counts as part of a name, so that a call of a quoted function is seen.
fn is_separator(character: char) -> bool {
    !character.is_alphanumeric() && !matches!(character, '_' | '"' | '`')
}

fn words(sql: &str) -> impl Iterator<Item = &str> {
    sql.split(is_separator).filter(|word| !word.is_empty())
}

fn has_word(sql: &str, wanted: &[&str]) -> bool {
    words(sql).any(|word| is_one_of(word, wanted))
}

fn is_one_of(word: &str, wanted: &[&str]) -> bool {
    wanted
        .iter()
        .any(|wanted| word.eq_ignore_ascii_case(wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_insert_of_given_values_is_taken_for_one() {
        for (sql, target) in [
            (
                "INSERT INTO orders (id, at) VALUES ($1, now());",
                "INSERT INTO orders ",
            ),
            (
                "-- sell\ninsert into orders values (?), (?)",
                "insert into orders values ",
            ),
            (
                "INSERT INTO t(a) VALUES (1) ON CONFLICT (a) DO NOTHING",
                "INSERT INTO t",
            ),
        ] {
            assert_eq!(Effect::of(sql), Effect::Insert(target));
        }
        for sql in [
            "INSERT INTO orders SELECT n FROM stock",
            "INSERT INTO orders VALUES ((SELECT n FROM stock))",
            "INSERT INTO orders VALUES (stock_left (1))",
            "INSERT INTO orders VALUES (\"Left\"(1))",
            "INSERT INTO t VALUES (1) ON CONFLICT (a) DO UPDATE SET a = 2",
            "INSERT OR REPLACE INTO t VALUES (1)",
            "/* read */ (SELECT 1)",
        ] {
            assert_eq!(Effect::of(sql), Effect::Any, "{sql}");
        }
        for sql in [
            "SET LOCAL ROLE admin",
            "SELECT set_config('app.tenant', $1, true)",
            "SELECT 1; SAVEPOINT mine",
            "CALL restock()",
            "",
        ] {
            assert_eq!(Effect::of(sql), Effect::Transaction, "{sql}");
        }
    }
}
