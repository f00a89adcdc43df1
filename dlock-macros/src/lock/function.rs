//! The parts of the annotated function: its parameters and its real body.

use crate::{at, is_key, is_marked};
use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Block, Expr, FnArg, Ident, ItemFn, Local, Pat, PatIdent, Result, Stmt, Type};
use syn::{Signature, parse_quote, parse_quote_spanned};

pub(super) struct Parameter {
    /// The variable with the whole argument.
    pub name: Ident,
    /// Its `#[cfg]` attributes, which each mention of it repeats.
    pub cfg: TokenStream,
    pub is_key: bool,
    /// The pattern that the user wrote in place of a name.
    pattern: Option<Pat>,
    /// Whether the body has yet to be given a `let` for the pattern.
    unbound: bool,
}

impl Parameter {
    /// Gives every parameter a name, so that a fallback can be passed whole arguments.
    pub fn name_all(signature: &mut Signature) -> Result<Vec<Self>> {
        signature.inputs.iter_mut().enumerate().map(Self::new).collect()
    }

    fn new((index, input): (usize, &mut FnArg)) -> Result<Self> {
        let (name, pattern) = match input {
            FnArg::Receiver(receiver) => (Ident::new("self", receiver.self_token.span), None),
            FnArg::Typed(typed) => match &*typed.pat {
                Pat::Ident(PatIdent { ident, by_ref: None, subpat: None, .. }) => {
                    (ident.clone(), None)
                }
                pattern => {
                    let name = format_ident!("argument{index}", span = at(pattern));
                    let pattern = std::mem::replace(&mut *typed.pat, parse_quote!(mut #name));
                    (name, Some(pattern))
                }
            },
        };
        let attributes = attributes(input);
        let cfg = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
        let (cfg, is_key) = (quote!(#(#cfg)*), is_marked(attributes)?);
        Ok(Self { name, cfg, is_key, unbound: pattern.is_some(), pattern })
    }

    /// The names that the user's code knows it by.
    pub fn names(&self) -> Vec<Ident> {
        let names = self.borrowing_pattern().map(|(_, names)| names);
        names.filter(|names| !names.is_empty()).unwrap_or_else(|| vec![self.name.clone()])
    }

    /// Binds the pattern's names to references, for the attribute's expressions.
    pub fn borrow(&self) -> Option<TokenStream> {
        let (Self { name, cfg, .. }, (pattern, _)) = (self, self.borrowing_pattern()?);
        Some(quote_spanned!(at(name)=> #cfg #[allow(unused_variables)] let #pattern = &#name;))
    }

    /// Binds the pattern as it was written, for the body.
    pub fn bind(&self) -> Option<TokenStream> {
        let (Self { name, cfg, .. }, pattern) = (self, self.pattern.as_ref()?);
        let binding = quote_spanned! {at(name)=>
            #cfg #[allow(unused_variables, clippy::toplevel_ref_arg)] let #pattern = #name;
        };
        self.unbound.then_some(binding)
    }

    fn borrowing_pattern(&self) -> Option<(Pat, Vec<Ident>)> {
        let (mut pattern, mut borrowing) = (self.pattern.clone()?, Borrowing(Vec::new()));
        borrowing.visit_pat_mut(&mut pattern);
        Some((pattern, borrowing.0))
    }
}

/// Drops `&`, `ref` and `mut` from a pattern, so that it matches a reference, and lists its names.
struct Borrowing(Vec<Ident>);

impl VisitMut for Borrowing {
    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        while let Pat::Reference(reference) = pattern {
            *pattern = (*reference.pat).clone();
        }
        if let Pat::Ident(binding) = pattern {
            (binding.by_ref, binding.mutability) = (None, None);
            self.0.push(binding.ident.clone());
        }
        visit_mut::visit_pat_mut(self, pattern);
    }
}

fn attributes(input: &mut FnArg) -> &mut Vec<Attribute> {
    match input {
        FnArg::Receiver(receiver) => &mut receiver.attrs,
        FnArg::Typed(typed) => &mut typed.attrs,
    }
}

/// Removes `#[key]`, which the compiler does not know.
pub(super) fn remove_marks(function: &mut ItemFn) {
    for input in &mut function.sig.inputs {
        attributes(input).retain(|attribute| !is_key(attribute));
    }
}

/// Finds the body in `{ Box::pin(async move { .. }) }`, which is what `#[async_trait]` leaves.
/// Locking around the box would release the lock before the body had started.
pub(super) fn boxed_body(block: &mut Block) -> Option<&mut Block> {
    let [Stmt::Expr(Expr::Call(call), None)] = &mut block.stmts[..] else { return None };
    let Expr::Path(callee) = &*call.func else { return None };
    let last_two = callee.path.segments.iter().rev().take(2).map(|segment| &segment.ident);
    match call.args.first_mut() {
        Some(Expr::Async(body)) if last_two.eq(["pin", "Box"]) => Some(&mut body.block),
        _ => None,
    }
}

/// Finds where `#[async_trait]` binds parameters again: `let x = x;` for a name, and
/// `let pattern = { ..; __arg1 };` for a pattern that it took out of the signature.
pub(super) struct Rebindings<'a>(pub &'a mut [Parameter]);

impl VisitMut for Rebindings<'_> {
    fn visit_local_mut(&mut self, local: &mut Local) {
        let (source, is_pattern) = match local.init.as_ref().map(|init| &*init.expr) {
            Some(Expr::Block(block)) => match block.block.stmts.last() {
                Some(Stmt::Expr(Expr::Path(path), None)) => (path.path.get_ident(), true),
                _ => (None, false),
            },
            Some(Expr::Path(path)) => (path.path.get_ident(), false),
            _ => (None, false),
        };
        let Some(parameter) = self.0.iter_mut().find(|parameter| Some(&parameter.name) == source)
        else {
            return visit_mut::visit_local_mut(self, local);
        };
        if is_pattern && parameter.name.to_string().starts_with("__arg") {
            parameter.pattern = Some(local.pat.clone());
        }
        // The key or the fallback may be its only use.
        local.attrs.push(parse_quote!(#[allow(unused_variables)]));
    }
}

/// The type as an expression may name it, with `_` for each `impl Trait`.
pub(super) fn nameable(ty: &Type) -> Type {
    struct Infer;
    impl VisitMut for Infer {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(_) => *ty = parse_quote_spanned!(at(ty)=> _),
                _ => visit_mut::visit_type_mut(self, ty),
            }
        }
    }
    let mut ty = ty.clone();
    Infer.visit_type_mut(&mut ty);
    ty
}
