//! The `#[sqlx(..)]` attributes, read as `FromRow` reads them. Their mistakes are its to report.

use heck::{ToKebabCase, ToLowerCamelCase, ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};
use proc_macro2::Ident;
use syn::ext::IdentExt;
use syn::punctuated::Punctuated;
use syn::{Attribute, Error, Lit, LitStr, Meta, Result, Token, Type};

use crate::options::literal;

pub struct Attributes(Vec<Meta>);

/// How a field becomes a parameter.
pub enum Encoding {
    Plain,
    Json,
    NullableJson,
    /// `try_from`, in reverse.
    Through(Box<Type>),
}

impl Attributes {
    pub fn of(attributes: &[Attribute]) -> Self {
        let lists = attributes
            .iter()
            .filter(|attribute| attribute.path().is_ident("sqlx"));
        let parse = Punctuated::<Meta, Token![,]>::parse_terminated;
        Self(
            lists
                .flat_map(|list| list.parse_args_with(parse))
                .flatten()
                .collect(),
        )
    }

    pub fn is_skipped(&self) -> bool {
        self.get("skip").is_some()
    }

    pub fn default(&self) -> Option<&Meta> {
        self.get("default")
    }

    pub fn column(&self, field: &Ident, container: &Self) -> String {
        if let Some(name) = self.text("rename") {
            return name.value();
        }
        let name = field.unraw().to_string();
        match container.text("rename_all").map(LitStr::value).as_deref() {
            Some("lowercase") => name.to_lowercase(),
            Some("UPPERCASE") => name.to_uppercase(),
            Some("snake_case") => name.to_snake_case(),
            Some("SCREAMING_SNAKE_CASE") => name.to_shouty_snake_case(),
            Some("kebab-case") => name.to_kebab_case(),
            Some("camelCase") => name.to_lower_camel_case(),
            Some("PascalCase") => name.to_upper_camel_case(),
            _ => name,
        }
    }

    pub fn encoding(&self) -> Result<Encoding> {
        if let Some(flatten) = self.get("flatten") {
            let message =
                "`Versioned` cannot see the columns of a flattened field; list them in this struct";
            return Err(Error::new_spanned(flatten, message));
        }
        match (self.get("json"), self.text("try_from")) {
            (Some(_), Some(both)) => {
                let message =
                    "`Versioned` cannot write a field with both `json` and `try_from`; keep one";
                Err(Error::new(both.span(), message))
            }
            (Some(Meta::List(_)), None) => Ok(Encoding::NullableJson),
            (Some(_), None) => Ok(Encoding::Json),
            (None, Some(stored)) => stored.parse().map(Encoding::Through),
            (None, None) => Ok(Encoding::Plain),
        }
    }

    fn get(&self, name: &str) -> Option<&Meta> {
        self.0.iter().find(|meta| meta.path().is_ident(name))
    }

    fn text(&self, name: &str) -> Option<&LitStr> {
        match literal(&self.get(name)?.require_name_value().ok()?.value)? {
            Lit::Str(text) => Some(text),
            _ => None,
        }
    }
}
