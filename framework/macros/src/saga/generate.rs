//! The code of `saga!`: a marker type for the saga and each step, and the enum of its rejections.

use pavane_protocol::{Plan, StepIndex};
use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;

use super::parse::{Saga, Step};
use crate::literal::option;

pub fn saga(saga: &Saga, plan: &Plan) -> TokenStream {
    let Saga {
        attributes,
        visibility,
        name,
        steps,
        ..
    } = saga;
    let (kind, text, deadline) = (saga.kind(), plan.as_str(), option(saga.deadline));
    let (request, has_pivot) = (&steps[0].triggers[0], plan.pivot().is_some());
    let infos = steps.iter().map(info);
    let markers = (0..)
        .zip(steps)
        .map(|(at, step)| marker(saga, plan, at, step));

    let rejection = format_ident!("{name}Rejection");
    let doc = format!("Why a step of [`{name}`] rejected.");
    let (mut variants, mut decoders, mut can_reject) = (Vec::new(), Vec::new(), Vec::new());
    for step in steps {
        let doc = format!("From the step `{}`.", step.name);
        if let Some(event) = &step.rejection {
            let variant = event.segments.last().map(|segment| &segment.ident);
            variants.push(quote_spanned!(event.span()=> #[doc = #doc] #variant(#event)));
            decoders.push(quote!(::pavane::__private::rejection(event).map(|event| event.map(#rejection::#variant))));
            can_reject.push(quote!(true));
        } else if let Some(child) = &step.child {
            let variant = &step.name;
            variants.push(quote!(#[doc = #doc] #variant(<#child as ::pavane::Saga>::Rejection)));
            decoders.push(
                quote!(<#child as ::pavane::Saga>::rejection(event).map(|event| event.map(#rejection::#variant))),
            );
            can_reject.push(quote!(<#child as ::pavane::Saga>::INFO.can_reject));
        }
    }
    let last = plan
        .last_steps()
        .iter()
        .map(|at| &steps[usize::from(at)].output);

    quote! {
        #(#attributes)*
        #[derive(Clone, Copy, Debug)]
        #visibility struct #name;

        #[doc = #doc]
        #[derive(Debug)]
        #[allow(dead_code, clippy::large_enum_variant, clippy::enum_variant_names)]
        #visibility enum #rejection { #(#variants,)* }

        impl ::pavane::Saga for #name {
            type Request = #request;
            type Rejection = #rejection;
            const INFO: &'static ::pavane::__private::SagaInfo = &::pavane::__private::SagaInfo {
                kind: #kind,
                plan: #text,
                deadline: #deadline,
                has_pivot: #has_pivot,
                can_reject: false #(|| #can_reject)*,
                steps: &[#(#infos),*],
            };

            #[allow(unused_variables)]
            fn rejection(event: &::pavane::__private::Payload) -> Option<::pavane::Result<#rejection>> {
                None #(.or_else(|| #decoders))*
            }
        }

        #(impl ::pavane::__private::EndsWith<#last> for #name {})*
        #(#markers)*
    }
}

fn info(step: &Step) -> TokenStream {
    let event = |event: &syn::Path| quote_spanned!(event.span()=> ::pavane::__private::EventInfo::of::<#event>());
    let (triggers, output) = (step.triggers.iter().map(event), event(&step.output));
    let rejection = option(step.rejection.as_ref().map(event));
    let child = option(
        step.child
            .as_ref()
            .map(|child| quote!(<#child as ::pavane::Saga>::INFO)),
    );
    quote!(::pavane::__private::StepInfo { triggers: &[#(#triggers),*], output: #output, rejection: #rejection, child: #child })
}

fn marker(saga: &Saga, plan: &Plan, at: StepIndex, step: &Step) -> TokenStream {
    let (visibility, saga) = (&saga.visibility, &saga.name);
    let Step {
        attributes,
        name,
        triggers,
        output,
        ..
    } = step;
    let (marker, doc) = (format_ident!("{saga}{name}"), format!("The step `{name}`."));
    let rejection = step
        .rejection
        .as_ref()
        .map_or(quote!(::pavane::Never), |event| quote!(#event));
    let mut checks = TokenStream::new();
    if let Some(event) = &step.rejection {
        let message = "a rejection is a value, and must not implement `Error`: `?` would then retry it, not reject";
        checks.extend(quote_spanned! {event.span()=>
            const _: () = {
                use ::pavane::__private::NotAnError as _;
                assert!(!::pavane::__private::Probe::<#event>::IS_ERROR, #message);
            };
        });
    }
    checks.extend(match &step.child {
        Some(child) => {
            let may_reject = plan.may_reject(at);
            quote_spanned! {child.span()=>
                impl ::pavane::__private::Spawns for #marker { type Child = #child; }
                const _: () = {
                    let child = <#child as ::pavane::Saga>::INFO;
                    assert!(!child.has_pivot, "a child saga cannot have a pivot: its parent may still abort");
                    assert!(#may_reject || !child.can_reject, "this child could reject once its parent's pivot has run");
                };
            }
        }
        None => quote!(impl ::pavane::__private::Acts for #marker {}),
    });
    if plan
        .pivot()
        .is_some_and(|pivot| pivot == at || plan.ancestors(at).contains(pivot))
    {
        checks.extend(quote!(impl ::pavane::__private::Final for #marker {}));
    }
    if at == 0 {
        let request = &step.triggers[0];
        let message =
            "a request is never published, so make the first step's event `searchable` instead";
        checks.extend(quote_spanned! {request.span()=>
            const _: () = assert!(!::pavane::__private::is_searchable::<#request>(), #message);
        });
    }
    if !step.pivot {
        checks.extend(quote!(impl ::pavane::__private::Reversible for #marker {}));
    }
    quote! {
        #[doc(hidden)]
        #[derive(Clone, Copy, Debug)]
        #visibility struct #marker;

        impl #saga {
            #[doc = #doc]
            #(#attributes)*
            #[allow(non_upper_case_globals, dead_code)]
            pub const #name: #marker = #marker;
        }

        impl ::pavane::Step for #marker {
            type Saga = #saga;
            type Output = #output;
            type Rejection = #rejection;
            const INDEX: u8 = #at;
        }

        #(
            impl ::pavane::__private::TriggeredBy<#triggers> for #marker {}
            impl ::pavane::__private::Recalls<#triggers> for #marker {}
        )*
        impl ::pavane::__private::Recalls<#output> for #marker {}
        impl ::pavane::__private::EmittedIn<#output> for #saga {}
        #checks
    }
}
