//! The code that registers an `impl` block's handlers.
//!
//! Each check is a call with the span of the user's token, so that its error points there. In the
//! generated code, `__d` is `pavane::dynamic` and `__p` is `pavane::__private`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, ItemImpl, Path, ReturnType, Type};

use super::attribute::{Kind, View};
use super::check::Handler;
use super::method::{Returns, erase};
use super::signature::Method;
use crate::literal::option;

/// `clear` is the method that the view's option of that name refers to.
pub fn registration(
    view: Option<&View>,
    block: &ItemImpl,
    handlers: &[Handler],
    clear: Option<&Method>,
) -> TokenStream {
    let mut definitions = Vec::new();
    for handler in handlers {
        if handler.kind == Kind::Step {
            for step in &handler.options.targets {
                definitions.push(step_definition(handler, step));
            }
        } else {
            definitions.push(guest_or_reaction_definition(handler));
        }
    }

    let register = match view {
        None => quote!(#(registry.add(#definitions);)*),
        Some(View { name, version, .. }) => {
            let clear = option(clear.map(|clear| erase(clear, quote!(), Returns::Done)));
            quote!(__p::add_view(registry, #name, #version, #clear, vec![#(#definitions),*]);)
        }
    };
    let (generics, _, bounds) = block.generics.split_for_impl();
    let target = &block.self_ty;
    quote! {
        impl #generics ::pavane::Handlers for #target #bounds {
            #[allow(unused_variables, unused_mut)]
            #[allow(clippy::needless_borrow, clippy::let_unit_value, clippy::unit_arg)]
            fn register(self: ::std::sync::Arc<Self>, registry: &mut ::pavane::dynamic::Registry) {
                use ::pavane::{__private as __p, dynamic as __d};
                #register
            }
        }
    }
}

/// The erased methods of one handler.
struct Methods {
    forward: TokenStream,
    then: Option<TokenStream>,
    complete: Option<TokenStream>,
    compensate: Option<TokenStream>,
}

/// An expression of the type `HandlerDefinition`.
fn definition(handler: &Handler, serves: TokenStream, methods: Methods) -> TokenStream {
    let name = option(
        handler
            .options
            .name
            .as_ref()
            .map(|name| quote!(#name.into())),
    );
    let policy = &handler.options.policy;
    let forward = methods.forward;
    let then = option(methods.then);
    let complete = option(methods.complete);
    let compensate = option(methods.compensate);
    quote! {{
        let mut __handler = __d::HandlerDefinition::new(#serves, #forward);
        __handler.name = #name;
        __handler.then = #then;
        __handler.complete = #complete;
        __handler.compensate = #compensate;
        #(__handler.policy.#policy;)*
        __handler
    }}
}

/// A call of the function `check` for one event that a method takes.
fn check_event(check: &str, event: &Type, against: &impl ToTokens) -> TokenStream {
    let check = Ident::new(check, event.span());
    quote_spanned!(event.span()=> __p::#check::<#event, _>(#against);)
}

/// A call of the function `check` for each event that a method takes.
fn check_events(check: &str, method: &Method, against: &impl ToTokens) -> TokenStream {
    method
        .events()
        .map(|parameter| check_event(check, &parameter.event, against))
        .collect()
}

fn return_type(method: &Method) -> TokenStream {
    match &method.returns {
        ReturnType::Type(_, written) => quote!(#written),
        ReturnType::Default => quote!(()),
    }
}

fn step_definition(handler: &Handler, step: &Path) -> TokenStream {
    let then = handler.then.as_ref().map(|then| {
        erase(
            then,
            check_events("ends_with", then, step),
            Returns::Output(step),
        )
    });
    let complete = handler.complete.as_ref().map(|complete| {
        erase(
            complete,
            check_events("recalls", complete, step),
            Returns::Done,
        )
    });
    let compensate = handler.compensate.as_ref().map(|compensate| {
        let checks = compensation_checks(&handler.forward, compensate, step);
        erase(compensate, checks, Returns::Done)
    });
    let methods = Methods {
        forward: forward_of_step(handler, step),
        then,
        complete,
        compensate,
    };

    let returns = return_type(&handler.forward);
    let may_wait = quote! {{
        #[allow(unused_imports)]
        use __p::NeverWaits as _;
        __p::Returns::<#returns>::MAY_WAIT
    }};
    definition(
        handler,
        quote!(__d::Serves::step(#step, #may_wait)),
        methods,
    )
}

fn forward_of_step(handler: &Handler, step: &Path) -> TokenStream {
    let forward = &handler.forward;
    let mut checks = TokenStream::new();
    let returns = if handler.then.is_some() {
        Returns::Child(step)
    } else {
        checks.extend(quote_spanned!(step.span()=> __p::acts(#step);));
        Returns::Outcome(step)
    };
    checks.extend(check_events("triggered_by", forward, step));

    if let Some(name) = &handler.options.compensate {
        if handler.compensate.is_some() {
            checks.extend(quote_spanned!(name.span()=> __p::reversible(#step);));
        } else if name == "none" && forward.can_write() {
            checks.extend(quote_spanned!(name.span()=> __p::is_final(#step);));
        }
    }
    erase(forward, checks, returns)
}

/// A step that reaches the outside or waits is compensated even if it never answered. It has no
/// output then, so its compensation may require only the step's triggers.
fn compensation_checks(forward: &Method, compensate: &Method, step: &Path) -> TokenStream {
    let returns = return_type(forward);
    let mut checks = TokenStream::new();
    for parameter in compensate.events() {
        let event = &parameter.event;
        if parameter.optional {
            checks.extend(check_event("recalls", event, step));
        } else if forward.is_outside() {
            checks.extend(check_event("surely_recalls", event, step));
        } else {
            checks.extend(check_event("recalls", event, step));
            checks.extend(quote_spanned! {event.span()=> {
                #[allow(unused_imports)]
                use __p::NeverWaits as _;
                __p::Returns::<#returns>::surely_recalls_if_it_waits::<#event, _>(#step);
            }});
        }
    }
    checks
}

fn guest_or_reaction_definition(handler: &Handler) -> TokenStream {
    let forward = &handler.forward;
    let parameter = forward.events().next();
    let event = &parameter
        .expect("the handler was checked to take one event")
        .event;
    let event_definition = quote_spanned!(event.span()=> __d::EventDefinition::of::<#event>());

    let mut checks = TokenStream::new();
    let serves = if let Some(saga) = handler.options.targets.first() {
        checks = check_events("emitted_in", forward, saga);
        let saga = quote!(<#saga as ::pavane::Saga>::definition().clone());
        quote!(__d::Serves::Guest(#saga, #event_definition))
    } else if handler.options.timer {
        quote!(__d::Serves::Timer(#event_definition))
    } else {
        quote!(__d::Serves::Event(#event_definition))
    };

    let after_verdict = |method: &Method| {
        let own_event = quote!(::std::marker::PhantomData::<#event>);
        erase(
            method,
            check_events("same_event", method, &own_event),
            Returns::Done,
        )
    };
    let methods = Methods {
        forward: erase(forward, checks, Returns::Done),
        then: None,
        complete: handler.complete.as_ref().map(after_verdict),
        compensate: handler.compensate.as_ref().map(after_verdict),
    };
    definition(handler, serves, methods)
}
