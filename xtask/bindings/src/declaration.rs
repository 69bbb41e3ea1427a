//! Turns rdma-sys's items into calls of the macros in `src/fabric/verbs/sys/`.

use crate::spelling::{Uses, number};
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use syn::{
    Expr, Fields, FieldsNamed, FnArg, ForeignItem, ForeignItemFn, Ident, ImplItem, Item, Lit, Pat,
    Type,
};

#[derive(PartialEq)]
pub enum Kind {
    Type,
    Function,
}

pub struct Declaration {
    pub kind: Kind,
    pub text: String,
    pub uses: Uses,
}

/// Every declaration by its name. One that cannot be written matters only if it is kept.
pub fn collect(items: &[Item]) -> BTreeMap<String, Result<Declaration>> {
    let mut all = BTreeMap::new();
    let mut add = |name: &Ident, kind, write: &dyn Fn(&mut Uses) -> Result<String>| {
        let mut uses = Uses::default();
        all.insert(name.to_string(), write(&mut uses).map(|text| Declaration { kind, text, uses }));
    };
    for item in items {
        if let Item::ForeignMod(block) = item {
            for item in &block.items {
                if let ForeignItem::Fn(it) = item {
                    add(&it.sig.ident, Kind::Function, &|uses| function(it, uses));
                }
            }
        } else if let Some(name) = type_name(item) {
            add(name, Kind::Type, &|uses| type_(name, item, items, uses));
        }
    }
    all
}

fn type_name(item: &Item) -> Option<&Ident> {
    match item {
        Item::Struct(it) => Some(&it.ident),
        Item::Union(it) => Some(&it.ident),
        Item::Enum(it) => Some(&it.ident),
        Item::Mod(it) => Some(&it.ident),
        Item::Type(it) => Some(&it.ident),
        _ => None,
    }
}

/// rdma-sys gives a C enum one of four forms, and each is kept, so that code reads the same on both.
fn type_(name: &Ident, item: &Item, items: &[Item], uses: &mut Uses) -> Result<String> {
    let is_this = |type_: &Type| matches!(type_, Type::Path(it) if it.path.is_ident(name));
    let (form, integer, values): (_, _, Vec<(&Ident, &Expr)>) = match item {
        Item::Union(it) => return record("union", name, &it.fields, uses),
        Item::Struct(it) => match &it.fields {
            Fields::Named(fields) => return record("struct", name, fields, uses),
            fields => {
                let field = fields.iter().next().context("it has no field")?;
                let members = items.iter().flat_map(|item| match item {
                    Item::Impl(block) if is_this(&block.self_ty) => &block.items[..],
                    _ => &[],
                });
                let values = members.filter_map(|member| match member {
                    ImplItem::Const(it) => Some((&it.ident, &it.expr)),
                    _ => None,
                });
                ("flags", uses.spell(&field.ty)?, values.collect())
            }
        },
        Item::Enum(it) => {
            let values =
                it.variants.iter().map(|it| Some((&it.ident, &it.discriminant.as_ref()?.1)));
            ("enum", "u32".into(), values.collect::<Option<_>>().context("a variant has no value")?)
        }
        Item::Mod(it) => {
            let members = it.content.as_ref().map_or(&[][..], |content| &content.1);
            let Some(Item::Type(alias)) = members.first() else { bail!("it is not a C enum") };
            ("mod", uses.spell(&alias.ty)?, constants(members, |_| true))
        }
        Item::Type(it) => ("type", uses.spell(&it.ty)?, constants(items, is_this)),
        _ => bail!("it is not a type"),
    };
    let lines =
        values.iter().map(|(name, value)| Ok(format!("    {name} = {},\n", number(value)?)));
    let lines = lines.collect::<Result<String>>()?;
    Ok(format!("constants! {{ {form} {name}: {integer} {{\n{lines}}}}}"))
}

fn constants(items: &[Item], is_wanted: impl Fn(&Type) -> bool) -> Vec<(&Ident, &Expr)> {
    let found = items.iter().filter_map(|item| match item {
        Item::Const(it) if is_wanted(&it.ty) => Some((&it.ident, &*it.expr)),
        _ => None,
    });
    found.collect()
}

fn record(keyword: &str, name: &Ident, fields: &FieldsNamed, uses: &mut Uses) -> Result<String> {
    let mut text = format!("record! {{ {keyword} {name} {{\n");
    for field in &fields.named {
        let field_name = field.ident.as_ref().context("a field has no name")?;
        let type_ = uses.spell(&field.ty)?.replace("Self", &name.to_string());
        text += &format!("    {field_name}: {type_},\n");
    }
    Ok(text + "}}")
}

fn function(function: &ForeignItemFn, uses: &mut Uses) -> Result<String> {
    let inputs = function.sig.inputs.iter().map(|input| {
        let FnArg::Typed(input) = input else { bail!("it is a method") };
        let Pat::Ident(name) = &*input.pat else { bail!("an argument has no name") };
        Ok(format!("{}: {}", name.ident, uses.spell(&input.ty)?))
    });
    let inputs = inputs.collect::<Result<Vec<_>>>()?.join(", ");
    let output = uses.spell_output(&function.sig.output)?;
    let link_name = function.attrs.iter().find(|attribute| attribute.path().is_ident("link_name"));
    let symbol = match link_name.map(|it| it.meta.require_name_value()).transpose()? {
        Some(syn::MetaNameValue {
            value: Expr::Lit(syn::ExprLit { lit: Lit::Str(it), .. }),
            ..
        }) => {
            format!(" = {:?}", it.value().trim_start_matches('\u{1}'))
        }
        _ => String::new(),
    };
    Ok(format!("fn {}({inputs}){output}{symbol};", function.sig.ident))
}
