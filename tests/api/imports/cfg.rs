//! Tells test-only code by its `#[cfg]` attributes.

use syn::{Attribute, Meta, Token, punctuated::Punctuated};

/// Whether `attributes` leave their item out of every build in which the options `unset` are off.
pub fn excludes(attributes: &[Attribute], unset: &[&str]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|attribute| value(&attribute.parse_args().unwrap(), unset) == Some(false))
}

/// `None` if it depends on the build.
fn value(condition: &Meta, unset: &[&str]) -> Option<bool> {
    let Meta::List(list) = condition else {
        return unset.iter().any(|option| condition.path().is_ident(option)).then_some(false);
    };
    let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap();
    let values: Vec<_> = parts.iter().map(|part| value(part, unset)).collect();
    if list.path.is_ident("not") {
        return values[0].map(|value| !value);
    }
    // One true part decides an `any`, and one false part an `all`.
    let decisive = list.path.is_ident("any");
    match values.contains(&Some(decisive)) {
        true => Some(decisive),
        false => (!values.contains(&None)).then_some(!decisive),
    }
}
