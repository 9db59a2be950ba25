//! The code that registers an `impl` block's handlers.
//!
//! Each check is a call with the span of the user's token, so that its error points there.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, ItemImpl, Path, ReturnType};

use super::attribute::{Kind, View};
use super::check::{self, Handler};
use super::signature::{Method, Parameter};
use crate::literal::option;

pub fn registration(view: Option<&View>, block: &ItemImpl, handlers: &[Handler]) -> TokenStream {
    let (generics, _, bounds) = block.generics.split_for_impl();
    let target = &block.self_ty;
    let specs = handlers
        .iter()
        .flat_map(|handler| match handler.marking.kind {
            Kind::Step => handler
                .marking
                .targets
                .iter()
                .map(|path| step(handler, path))
                .collect(),
            Kind::Guest | Kind::On => vec![reaction(handler)],
        });
    let register = match view {
        None => quote!(#(registry.add(#specs);)*),
        Some(View {
            name,
            version,
            clear,
        }) => {
            let clear = clear
                .as_ref()
                .and_then(|clear| check::named(block, clear).ok());
            let clear = option(clear.map(|clear| method(&clear, quote!(), quote!(done), quote!())));
            quote!(registry.add_view(#name, #version, #clear, vec![#(#specs),*]);)
        }
    };
    quote! {
        impl #generics ::pavane::Handlers for #target #bounds {
            #[allow(unused_variables, clippy::needless_update, clippy::needless_borrow, clippy::let_unit_value, clippy::unit_arg)]
            fn register(self: ::std::sync::Arc<Self>, registry: &mut ::pavane::__private::Registry) {
                use ::pavane::__private as __p;
                #register
            }
        }
    }
}

fn spec(
    handler: &Handler,
    serves: TokenStream,
    [forward, then, complete, compensate]: [TokenStream; 4],
) -> TokenStream {
    let (name, policy) = (
        option(handler.marking.name.as_ref()),
        &handler.marking.policy,
    );
    quote! {
        __p::Spec {
            serves: #serves,
            name: #name,
            policy: __p::Policy { #policy ..__p::Policy::DEFAULT },
            forward: #forward,
            then: #then,
            complete: #complete,
            compensate: #compensate,
        }
    }
}

/// A call of `check` for each event that the method takes.
fn event_checks(
    method: &Method,
    check: impl Fn(bool) -> &'static str,
    against: &impl quote::ToTokens,
) -> TokenStream {
    let checks = method.events().map(|(event, optional)| {
        let check = Ident::new(check(optional), event.span());
        quote_spanned!(event.span()=> __p::#check::<#event, _>(#against);)
    });
    quote!(#(#checks)*)
}

fn step(handler: &Handler, step: &Path) -> TokenStream {
    let forward = &handler.forward;
    let (outcome, mut checks) = match &handler.then {
        Some(_) => (quote!(spawned), quote!()),
        None => (
            quote!(outcome),
            quote_spanned!(step.span()=> __p::acts(#step);),
        ),
    };
    checks.extend(event_checks(forward, |_| "triggered_by", step));
    checks.extend(match (&handler.marking.compensate, &handler.compensate) {
        (Some(name), Some(_)) => quote_spanned!(name.span()=> __p::reversible(#step);),
        (Some(name), None) if name == "none" && forward.can_write() => {
            quote_spanned!(name.span()=> __p::is_final(#step);)
        }
        _ => quote!(),
    });
    let against = quote!(#step,);
    // A step that was begun and never answered is undone too, and has no output then.
    let unsure = forward.is_outside();
    // Whether a step may wait is asked of its return type, which an alias may hide from a macro.
    let returns = match &forward.returns {
        ReturnType::Type(_, returns) => quote!(#returns),
        ReturnType::Default => quote!(()),
    };
    let methods = [
        method(forward, checks, outcome, against.clone()),
        option(handler.then.as_ref().map(|then| {
            method(
                then,
                event_checks(then, |_| "ends_with", step),
                quote!(output),
                against,
            )
        })),
        closing(&handler.complete, |method| {
            event_checks(method, |_| "recalls", step)
        }),
        closing(&handler.compensate, |method| {
            let mut checks = event_checks(
                method,
                |optional| {
                    if unsure && !optional {
                        "surely_recalls"
                    } else {
                        "recalls"
                    }
                },
                step,
            );
            for (event, _) in method
                .events()
                .filter(|&(_, optional)| !unsure && !optional)
            {
                checks.extend(quote_spanned! {event.span()=> {
                    #[allow(unused_imports)]
                    use __p::NeverWaits as _;
                    __p::Probe::<#returns>::surely_recalls_if_it_waits::<#event, _>(#step);
                }});
            }
            checks
        }),
    ];
    let may_wait = quote! {{
        #[allow(unused_imports)]
        use __p::NeverWaits as _;
        __p::Probe::<#returns>::MAY_WAIT
    }};
    spec(
        handler,
        quote!(__p::Serves::step(#step, #may_wait)),
        methods,
    )
}

fn closing(closing: &Option<Method>, checks: impl Fn(&Method) -> TokenStream) -> TokenStream {
    option(
        closing
            .as_ref()
            .map(|closing| method(closing, checks(closing), quote!(done), quote!())),
    )
}

fn reaction(handler: &Handler) -> TokenStream {
    let Some((event, _)) = handler.forward.events().next() else {
        return TokenStream::new();
    };
    let info = quote_spanned!(event.span()=> __p::EventInfo::of::<#event>());
    let (serves, checks) = match handler.marking.targets.first() {
        Some(saga) => {
            let serves = quote!(__p::Serves::Guest(<#saga as ::pavane::Saga>::INFO, #info));
            (
                serves,
                event_checks(&handler.forward, |_| "emitted_in", saga),
            )
        }
        None if handler.marking.timer => (quote!(__p::Serves::Timer(#info)), quote!()),
        None => (quote!(__p::Serves::Event(#info)), quote!()),
    };
    let same = |method: &Method| {
        event_checks(
            method,
            |_| "same_event",
            &quote!(::std::marker::PhantomData::<#event>),
        )
    };
    let forward = method(&handler.forward, checks, quote!(done), quote!());
    let methods = [
        forward,
        option(None::<Ident>),
        closing(&handler.complete, same),
        closing(&handler.compensate, same),
    ];
    spec(handler, serves, methods)
}

/// Erases a method's types. `convert` names the function that turns what it returns into an answer.
fn method(
    method: &Method,
    checks: TokenStream,
    convert: TokenStream,
    step: TokenStream,
) -> TokenStream {
    let [mut decode, mut borrow, mut choose, mut open, mut close] =
        [(); 5].map(|()| TokenStream::new());
    let mut arguments = Vec::new();
    for (at, parameter) in method.parameters.iter().enumerate() {
        let local = format_ident!("__parameter{at}");
        arguments.push(match parameter {
            Parameter::Event {
                name,
                event,
                optional,
            } => {
                let (read, argument) = if *optional {
                    (quote!(optional), quote!(#local.as_ref()))
                } else {
                    (quote!(required), quote!(&#local))
                };
                decode.extend(quote!(let #local = __p::#read::<#event>(__payloads)?;));
                borrow.extend(name.as_ref().map(|name| quote!(let #name = #argument;)));
                argument
            }
            Parameter::Entities {
                holder,
                key,
                mutable,
            } => {
                let key = key.as_ref().map_or(quote!(call.key()?), |key| quote!(#key));
                choose.extend(quote!(let #local = <#holder>::choose(call, &mut __keys, #key)?;));
                let mutable = mutable.then(|| quote!(mut));
                open.extend(quote!(let #mutable #local = <#holder>::open(__cx, #local)?;));
                close.extend(mutable.as_ref().map(|_| quote!(#local.close(__cx)?;)));
                quote!(&#mutable #local)
            }
            Parameter::Context(_) => quote!(__cx),
            Parameter::Call => quote!(&__call),
            Parameter::Sql(..) => quote!(__p::FromSql::take(__sql)?),
        });
    }
    let copy = method
        .parameters
        .iter()
        .any(|parameter| matches!(parameter, Parameter::Call));
    let copy = copy.then(|| quote!(let __call = ::pavane::Call::clone(__cx);));
    let mode = match method
        .database()
        .map(|database| format_ident!("{database}"))
    {
        Some(database) => quote!(Sql(__p::Database::#database)),
        None if method.is_async => quote!(Outside),
        None => quote!(Plain),
    };
    let (name, wait) = (&method.name, method.is_async.then(|| quote!(.await)));
    let span = if let ReturnType::Type(_, returns) = &method.returns {
        returns.span()
    } else {
        name.span()
    };
    let returned = Ident::new("__returned", span);
    let answer = quote_spanned!(span=> __p::#convert(#step #returned));
    let events = method
        .events()
        .map(|(event, _)| quote_spanned!(event.span()=> <#event as ::pavane::Event>::NAME));
    // A key expression sees the method's events and `call`, the latter under the user's own hygiene.
    quote! {{
        #checks
        let __this = self.clone();
        __p::Method::new(__p::Mode::#mode, vec![#(#events),*], __p::masking_errors(move |call, __payloads| {
            #decode
            #[allow(unused_mut)]
            let mut __keys = Vec::new();
            #borrow
            #choose
            let __this = __this.clone();
            Ok(__p::Prepared::new(__keys, move |__cx, __sql| Box::pin(async move {
                #copy
                #open
                let #returned = __this.#name(#(#arguments),*) #wait;
                #close
                #answer
            })))
        }))
    }}
}
