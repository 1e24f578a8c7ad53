//! The grammar of key templates: Rust's format strings, with a field path in each placeholder.

use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::{Ident, Index, Member};

/// The runtime's limit on a key.
const MAX_KEY_BYTES: usize = 1024;

#[derive(Debug)]
pub struct Template {
    /// The format string, with every placeholder positional.
    pub format: String,
    pub placeholders: Vec<Placeholder>,
}

/// `{argument.field.0}`
#[derive(Debug, PartialEq)]
pub struct Placeholder {
    /// Without any `r#`.
    pub argument: String,
    pub fields: Vec<String>,
}

impl Template {
    /// The error is a message for the user.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("a key cannot be empty; name what it guards, as in \"seat:{id}\"".into());
        }
        let mut format = String::new();
        let mut placeholders = Vec::new();
        let mut fixed_bytes = 0;
        let mut rest = text;
        while let Some(next) = rest.chars().next() {
            let escaped = rest.starts_with("{{") || rest.starts_with("}}");
            if escaped || !matches!(next, '{' | '}') {
                let fixed;
                (fixed, rest) = rest.split_at(if escaped { 2 } else { next.len_utf8() });
                format.push_str(fixed);
                fixed_bytes += next.len_utf8();
                continue;
            }
            if next == '}' {
                return Err(
                    "this key has a `}` that closes nothing; write `}}` for a brace".into(),
                );
            }
            let inside;
            (inside, rest) = rest[1..].split_once('}').ok_or(
                "this key has a `{` that is never closed; add `}`, or write `{{` for a brace",
            )?;
            let (path, spec) = inside.split_at(inside.find(':').unwrap_or(inside.len()));
            placeholders.push(Placeholder::parse(path).ok_or_else(|| not_a_path(inside))?);
            if !spec.strip_prefix(':').is_none_or(is_format_spec) {
                return Err(format!(
                    "`{}` is not a format for a key; write one such as `:08`, `:x` or `:?`",
                    spec.escape_debug()
                ));
            }
            format.extend(["{", spec, "}"]);
        }
        if fixed_bytes > MAX_KEY_BYTES {
            return Err(format!(
                "a key has at most {MAX_KEY_BYTES} bytes; shorten this one"
            ));
        }
        Ok(Self {
            format,
            placeholders,
        })
    }
}

impl Placeholder {
    fn parse(path: &str) -> Option<Self> {
        let mut names = path
            .trim()
            .split('.')
            .map(|name| name.strip_prefix("r#").unwrap_or(name));
        let argument = names.next().filter(|name| identifier(name).is_some())?;
        let fields = names.map(|name| member(name).map(|_| name.to_owned()));
        Some(Self {
            argument: argument.to_owned(),
            fields: fields.collect::<Option<_>>()?,
        })
    }
}

/// The field called `name`, which may be a keyword or a tuple's index.
pub fn member(name: &str) -> Option<Member> {
    match name.parse::<u16>() {
        Ok(index) => Some(Member::Unnamed(Index::from(usize::from(index)))),
        Err(_) if ["_", "crate", "self", "Self", "super"].contains(&name) => None,
        Err(_) => identifier(name).map(|plain| {
            Member::Named(
                syn::parse_str(name).unwrap_or_else(|_| Ident::new_raw(name, plain.span())),
            )
        }),
    }
}

fn identifier(name: &str) -> Option<Ident> {
    // The compiler's lexer reports some text as an error of its own, so it sees only words.
    let is_word = name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let is_word = is_word && !name.starts_with(char::is_numeric);
    is_word.then(|| Ident::parse_any.parse_str(name).ok())?
}

fn not_a_path(inside: &str) -> String {
    format!(
        "`{{{}}}` must name an argument or its field, as in `{{id}}` or `{{order.id}}`; \
         for anything else, write `key = format!(...)`",
        inside.escape_debug()
    )
}

/// Rust's format spec, less what a key must not use: positional counts, and `p` (an address means
/// nothing to another process).
fn is_format_spec(spec: &str) -> bool {
    const ALIGNMENTS: [char; 3] = ['<', '^', '>'];
    let mut after_fill = spec.chars();
    after_fill.next();
    let rest = (after_fill.as_str().strip_prefix(ALIGNMENTS))
        .or_else(|| spec.strip_prefix(ALIGNMENTS))
        .unwrap_or(spec);
    let rest = rest.strip_prefix(['+', '-']).unwrap_or(rest);
    let rest = rest.strip_prefix('#').unwrap_or(rest);
    let rest = rest.strip_prefix('0').unwrap_or(rest);
    let rest = after_count(rest).unwrap_or(rest);
    let kind = rest.strip_prefix('.').map_or(Some(rest), after_count);
    kind.is_some_and(|kind| ["", "?", "x?", "X?", "x", "X", "o", "b", "e", "E"].contains(&kind))
}

/// Skips a width or a precision: `8`, or `name$`.
fn after_count(text: &str) -> Option<&str> {
    match text.split_once('$') {
        Some((name, rest)) if identifier(name).is_some() => Some(rest),
        _ => {
            let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &text[..text.len() - rest.len()];
            digits.parse::<u16>().ok().map(|_| rest)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn escape(text: &str) -> String {
        text.replace('{', "{{").replace('}', "}}")
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_and_placeholders_come_back_in_order(
            parts in prop::collection::vec(
                (
                    "[a-z:{}é \"\\\\]{0,6}",
                    "[a-z][a-z0-9_]{0,5}",
                    prop::collection::vec("f[a-z]{0,3}|[0-9]|type", 0..3),
                    "(:([*:0]?[<^>])?\\+?#?0?([1-9]|w\\$)?(\\.[0-9])?[?xb]?)?",
                ),
                1..5,
            ),
        ) {
            let (mut text, mut format, mut placeholders) = (String::new(), String::new(), vec![]);
            for (fixed, argument, fields, spec) in parts {
                let path = [std::slice::from_ref(&argument), &fields].concat().join(".");
                text += &format!("{}{{{path}{spec}}}", escape(&fixed));
                format += &format!("{}{{{spec}}}", escape(&fixed));
                placeholders.push(Placeholder { argument, fields });
            }
            let template = Template::parse(&text).unwrap();
            prop_assert_eq!(template.format, format);
            prop_assert_eq!(template.placeholders, placeholders);
        }

        #[test]
        fn escaped_text_has_no_placeholders(text in "(?s).{1,40}") {
            let template = Template::parse(&escape(&text)).unwrap();
            prop_assert_eq!(template.format, escape(&text));
            prop_assert_eq!(template.placeholders, []);
        }

        #[test]
        fn any_text_is_read_or_refused_with_a_fix(
            text in "(?s).*|[{}a0.:$#r_ é²<\\n]{0,12}|\\{(a\\.|a:)?.{0,4}\\}",
        ) {
            match Template::parse(&text) {
                Ok(template) => prop_assert!(template.format.len() <= text.len()),
                Err(message) => prop_assert!(message.contains("; "), "{}", message),
            }
        }
    }

    #[test]
    fn formats_that_would_change_the_meaning_are_refused() {
        for text in [
            "{a:p}", "{a:1$}", "{a:0$}", "{a:.*}", "{a:.}", "{a:b:c}", "{}", "{0}", "{a()}",
        ] {
            assert!(Template::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_length_limit_counts_an_escaped_brace_once() {
        assert!(Template::parse(&"{{".repeat(1024)).is_ok());
        assert!(Template::parse(&"{{".repeat(1025)).is_err());
    }
}
