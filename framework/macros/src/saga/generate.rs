//! The code of `saga!`: a marker type for the saga and for each step, and the enum of rejections.

use pavane_protocol::{Plan, StepIndex};
use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, Path};

use super::parse::{Saga, Step};
use crate::Root;
use crate::literal::option;

pub fn saga(root: Root, saga: &Saga, plan: &Plan) -> TokenStream {
    let generator = Generator { root, saga, plan };
    let mut code = generator.saga_type();
    for (index, step) in (0..).zip(&saga.steps) {
        code.extend(generator.step_type(index, step));
        code.extend(generator.step_facts(index, step));
        code.extend(generator.step_assertions(index, step));
    }
    code
}

struct Generator<'a> {
    root: Root,
    saga: &'a Saga,
    plan: &'a Plan,
}

/// The pieces of code that concern a saga's rejections. Each has an entry for each step that has a
/// rejection or a child.
#[derive(Default)]
struct Rejections {
    variants: Vec<TokenStream>,
    /// Expressions that give the variant if `event` is that step's rejection.
    decoders: Vec<TokenStream>,
    /// Constant expressions that say whether the step can reject.
    can_reject: Vec<TokenStream>,
}

impl Generator<'_> {
    fn saga_type(&self) -> TokenStream {
        let root = self.root;
        let Saga {
            attributes,
            visibility,
            name,
            steps,
            ..
        } = self.saga;
        let kind = self.saga.kind();
        let request = &steps[0].triggers[0];
        let has_pivot = self.plan.pivot().is_some();
        let definition = self.saga_definition();

        let rejection = format_ident!("{name}Rejection");
        let rejection_doc = format!("Why a step of [`{name}`] rejected.");
        let Rejections {
            variants,
            decoders,
            can_reject,
        } = self.rejections(&rejection);

        quote! {
            #(#attributes)*
            #[derive(Clone, Copy, Debug)]
            #visibility struct #name;

            #[doc = #rejection_doc]
            #[derive(Debug)]
            #[allow(dead_code, clippy::large_enum_variant, clippy::enum_variant_names)]
            #visibility enum #rejection { #(#variants,)* }

            impl #root::Saga for #name {
                type Request = #request;
                type Rejection = #rejection;
                const KIND: &'static str = #kind;
                const HAS_PIVOT: bool = #has_pivot;
                const CAN_REJECT: bool = false #(|| #can_reject)*;

                fn definition() -> &'static #root::dynamic::SagaDefinition {
                    static DEFINITION: ::std::sync::LazyLock<#root::dynamic::SagaDefinition> =
                        ::std::sync::LazyLock::new(|| #definition);
                    &DEFINITION
                }

                #[allow(unused_variables)]
                fn rejection(event: &#root::__private::Payload) -> ::std::option::Option<#rejection> {
                    ::std::option::Option::None #(.or_else(|| #decoders))*
                }
            }
        }
    }

    fn rejections(&self, enum_name: &Ident) -> Rejections {
        let root = self.root;
        let mut rejections = Rejections::default();
        for step in &self.saga.steps {
            let doc = format!("From the step `{}`.", step.name);
            if let Some(event) = &step.rejection {
                let variant = event.segments.last().map(|segment| &segment.ident);
                let decoder = quote!(#root::__private::decode_rejection(event));
                let declaration = quote_spanned!(event.span()=> #[doc = #doc] #variant(#event));
                rejections.variants.push(declaration);
                rejections
                    .decoders
                    .push(quote!(#decoder.map(#enum_name::#variant)));
                rejections.can_reject.push(quote!(true));
            } else if let Some(child) = &step.child {
                let variant = &step.name;
                let child = quote!(<#child as #root::Saga>);
                let decoder = quote!(#child::rejection(event));
                rejections
                    .variants
                    .push(quote!(#[doc = #doc] #variant(#child::Rejection)));
                rejections
                    .decoders
                    .push(quote!(#decoder.map(#enum_name::#variant)));
                rejections.can_reject.push(quote!(#child::CAN_REJECT));
            }
        }
        rejections
    }

    /// An expression that builds the saga's `SagaDefinition`.
    fn saga_definition(&self) -> TokenStream {
        let root = self.root;
        let kind = self.saga.kind();
        let plan = self.plan.as_str();
        let deadline = option(self.saga.deadline);
        let steps = self
            .saga
            .steps
            .iter()
            .map(|step| self.step_definition(step));
        quote!(#root::__private::define_saga(#kind, #plan, #deadline, ::std::vec![#(#steps),*]))
    }

    fn step_definition(&self, step: &Step) -> TokenStream {
        let root = self.root;
        let triggers = step
            .triggers
            .iter()
            .map(|event| self.event_definition(event));
        let output = self.event_definition(&step.output);

        let mut definition =
            quote!(#root::dynamic::StepDefinition::new(::std::vec![#(#triggers),*], #output));
        if let Some(rejection) = &step.rejection {
            let rejection = self.event_definition(rejection);
            definition.extend(quote!(.with_rejection(#rejection)));
        }
        if let Some(child) = &step.child {
            definition.extend(quote!(.with_child(<#child as #root::Saga>::definition().clone())));
        }
        definition
    }

    fn event_definition(&self, event: &Path) -> TokenStream {
        let root = self.root.at(event.span());
        quote_spanned!(event.span()=> #root::dynamic::EventDefinition::of::<#event>())
    }

    /// The name of the hidden type behind a constant such as `Checkout::Reserve`.
    fn marker(&self, step: &Step) -> Ident {
        let saga = &self.saga.name;
        let step = &step.name;
        format_ident!("{saga}{step}")
    }

    fn step_type(&self, index: StepIndex, step: &Step) -> TokenStream {
        let root = self.root;
        let visibility = &self.saga.visibility;
        let saga = &self.saga.name;
        let Step {
            attributes,
            name,
            output,
            ..
        } = step;
        let marker = self.marker(step);
        let doc = format!("The step `{name}`.");
        let rejection = match &step.rejection {
            Some(event) => quote!(#event),
            None => quote!(#root::Never),
        };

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

            impl #root::Step for #marker {
                type Saga = #saga;
                type Output = #output;
                type Rejection = #rejection;
                const INDEX: u8 = #index;
            }
        }
    }

    /// Implements the traits by which `#[handlers]` checks a handler against the plan.
    fn step_facts(&self, index: StepIndex, step: &Step) -> TokenStream {
        let root = self.root;
        let saga = &self.saga.name;
        let marker = self.marker(step);
        let Step {
            triggers, output, ..
        } = step;

        let mut facts = quote! {
            #(
                impl #root::__private::TriggeredBy<#triggers> for #marker {}
                impl #root::__private::Recalls<#triggers> for #marker {}
            )*
            impl #root::__private::Recalls<#output> for #marker {}
            impl #root::__private::EmittedIn<#output> for #saga {}
        };
        facts.extend(match &step.child {
            Some(child) => {
                quote!(impl #root::__private::Spawns for #marker { type Child = #child; })
            }
            None => quote!(impl #root::__private::Acts for #marker {}),
        });
        if self.plan.last_steps().contains(index) {
            facts.extend(quote!(impl #root::__private::EndsWith<#output> for #saga {}));
        }
        if self.plan.is_final(index) {
            facts.extend(quote!(impl #root::__private::Final for #marker {}));
        }
        if !step.pivot {
            facts.extend(quote!(impl #root::__private::Reversible for #marker {}));
        }
        facts
    }

    /// Checks what depends on other types, and so cannot be checked by the macro itself.
    fn step_assertions(&self, index: StepIndex, step: &Step) -> TokenStream {
        let root = self.root;
        let mut assertions = TokenStream::new();

        if let Some(event) = &step.rejection {
            let message = "a rejection is a value, and must not implement `Error`: `?` would then \
                           retry it, not reject";
            assertions.extend(quote_spanned! {event.span()=>
                const _: () = {
                    #[allow(unused_imports)]
                    use #root::__private::NotAnError as _;
                    assert!(!#root::__private::Probe::<#event>::IS_ERROR, #message);
                };
            });
        }
        if let Some(child) = &step.child {
            let may_reject = self.plan.may_reject(index);
            let has_pivot = "a child saga cannot have a pivot: its parent may still abort";
            let rejects_late = "this child could reject once its parent's pivot has run";
            assertions.extend(quote_spanned! {child.span()=>
                const _: () = {
                    let can_reject = <#child as #root::Saga>::CAN_REJECT;
                    assert!(!<#child as #root::Saga>::HAS_PIVOT, #has_pivot);
                    assert!(#may_reject || !can_reject, #rejects_late);
                };
            });
        }
        if index == 0 {
            let request = &step.triggers[0];
            let message =
                "a request is never published, so make the first step's event `searchable` instead";
            assertions.extend(quote_spanned! {request.span()=>
                const _: () = assert!(!#root::__private::is_searchable::<#request>(), #message);
            });
        }
        assertions
    }
}
