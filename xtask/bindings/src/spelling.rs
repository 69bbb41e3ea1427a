//! Spells types and constants briefly, and notes the names that they use.

use anyhow::{Context, Result, bail};
use std::collections::BTreeSet;
use syn::{Expr, GenericArgument, Lit, PathArguments, ReturnType, Type, UnOp};

/// Rust or `libc` declares these. The size of a `pthread_` type depends on the architecture.
fn is_foreign(name: &str) -> bool {
    let is_integer = name
        .strip_prefix(['i', 'u'])
        .is_some_and(|bits| ["8", "16", "32", "64", "size"].contains(&bits));
    is_integer
        || name == "Self"
        || ["c_", "pthread_", "sockaddr"].iter().any(|it| name.starts_with(it))
}

/// The names of rdma-core's that a declaration uses.
#[derive(Default)]
pub struct Uses {
    pub by_value: BTreeSet<String>,
    pub by_pointer: BTreeSet<String>,
}

impl Uses {
    pub fn spell(&mut self, type_: &Type) -> Result<String> {
        self.spell_at(type_, false)
    }

    pub fn spell_output(&mut self, output: &ReturnType) -> Result<String> {
        match output {
            ReturnType::Default => Ok(String::new()),
            ReturnType::Type(_, type_) => Ok(format!(" -> {}", self.spell(type_)?)),
        }
    }

    fn spell_at(&mut self, type_: &Type, is_pointee: bool) -> Result<String> {
        Ok(match type_ {
            Type::Array(array) => {
                format!("[{}; {}]", self.spell(&array.elem)?, number(&array.len)?)
            }
            Type::Ptr(pointer) => {
                let access = if pointer.mutability.is_some() { "mut" } else { "const" };
                format!("*{access} {}", self.spell_at(&pointer.elem, true)?)
            }
            Type::BareFn(function) => {
                let inputs = function.inputs.iter().map(|input| self.spell(&input.ty));
                let inputs = inputs.collect::<Result<Vec<_>>>()?.join(", ");
                format!("unsafe extern \"C\" fn({inputs}){}", self.spell_output(&function.output)?)
            }
            Type::Path(path) => self.spell_path(&path.path, is_pointee)?,
            _ => bail!("it has a type that C does not"),
        })
    }

    fn spell_path(&mut self, path: &syn::Path, is_pointee: bool) -> Result<String> {
        let mut segments = path.segments.iter().rev();
        let last = segments.next().context("a path is empty")?;
        let name = last.ident.to_string();
        if let PathArguments::AngleBracketed(generics) = &last.arguments {
            return match generics.args.first() {
                Some(GenericArgument::Type(inner)) if name == "Option" => {
                    Ok(format!("Option<{}>", self.spell(inner)?))
                }
                _ => bail!("it uses the generic type {name}"),
            };
        }
        if let Some(module) = segments.next().filter(|_| name == "Type") {
            self.by_value.insert(module.ident.to_string());
            return Ok(format!("{}::Type", module.ident));
        }
        if let Some(bits) = name.strip_prefix("__be").or(name.strip_prefix("__u")) {
            return Ok(format!("u{bits}"));
        }
        if !is_foreign(&name) {
            let names = if is_pointee { &mut self.by_pointer } else { &mut self.by_value };
            names.insert(name.clone());
        }
        Ok(name)
    }
}

/// The integer in `7`, `-1` or `ibv_send_flags(8)`.
pub fn number(expression: &Expr) -> Result<i128> {
    match expression {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(integer), .. }) => Ok(integer.base10_parse()?),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => Ok(-number(&unary.expr)?),
        Expr::Call(call) if call.args.len() == 1 => number(&call.args[0]),
        _ => bail!("a constant is not an integer"),
    }
}
