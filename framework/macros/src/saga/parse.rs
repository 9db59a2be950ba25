//! The syntax of `saga!`.

use pavane_protocol::check_token;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Error, Ident, LitStr, Path, Result, Token, Visibility, braced, parenthesized, token,
};

use crate::literal::{self, Span};

syn::custom_keyword!(after);

pub struct Saga {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub name: Ident,
    pub kind: Option<LitStr>,
    pub deadline: Option<Span>,
    pub steps: Vec<Step>,
}

/// `Name: A + B after C, D => Output | Rejection, options;`
pub struct Step {
    pub attributes: Vec<Attribute>,
    pub name: Ident,
    pub triggers: Vec<Path>,
    pub after: Vec<Ident>,
    pub output: Path,
    pub rejection: Option<Path>,
    pub pivot: bool,
    pub deadline: Option<Span>,
    pub child: Option<Path>,
}

fn value<T>(input: ParseStream, read: impl FnOnce(ParseStream) -> Result<T>) -> Result<Option<T>> {
    input.parse::<Token![=]>()?;
    read(input).map(Some)
}

impl Parse for Saga {
    fn parse(input: ParseStream) -> Result<Self> {
        let (attributes, visibility, name) = (
            Attribute::parse_outer(input)?,
            input.parse()?,
            input.parse()?,
        );
        let mut saga = Self {
            attributes,
            visibility,
            name,
            kind: None,
            deadline: None,
            steps: Vec::new(),
        };
        if input.peek(token::Paren) {
            let options;
            parenthesized!(options in input);
            while !options.is_empty() {
                let key: Ident = options.parse()?;
                match key.to_string().as_str() {
                    "deadline" => saga.deadline = value(&options, Span::parse)?,
                    "kind" => {
                        saga.kind = value(&options, |input| literal::checked(input, check_token))?
                    }
                    _ => return Err(Error::new(key.span(), "expected `deadline` or `kind`")),
                }
                options.parse::<Option<Token![,]>>()?;
            }
        }
        let body;
        braced!(body in input);
        saga.steps = Punctuated::<Step, Token![;]>::parse_terminated(&body)?
            .into_iter()
            .collect();
        Ok(saga)
    }
}

impl Parse for Step {
    fn parse(input: ParseStream) -> Result<Self> {
        let (attributes, name, _) = (
            Attribute::parse_outer(input)?,
            input.parse()?,
            input.parse::<Token![:]>()?,
        );
        let triggers = Punctuated::<Path, Token![+]>::parse_separated_nonempty(input)?
            .into_iter()
            .collect();
        let mut after = Vec::new();
        if input.parse::<Option<after>>()?.is_some() {
            after.extend(Punctuated::<Ident, Token![,]>::parse_separated_nonempty(
                input,
            )?);
        }
        let (_, output) = (input.parse::<Token![=>]>()?, input.parse()?);
        let rejection = input
            .parse::<Option<Token![|]>>()?
            .map(|_| input.parse())
            .transpose()?;
        let (pivot, deadline, child) = Default::default();
        let mut step = Self {
            attributes,
            name,
            triggers,
            after,
            output,
            rejection,
            pivot,
            deadline,
            child,
        };
        while input.parse::<Option<Token![,]>>()?.is_some() {
            let key: Ident = input.parse()?;
            match key.to_string().as_str() {
                "pivot" => step.pivot = true,
                "deadline" => step.deadline = value(input, Span::parse)?,
                "child" => step.child = value(input, Path::parse)?,
                _ => {
                    return Err(Error::new(
                        key.span(),
                        "expected `pivot`, `deadline` or `child`",
                    ));
                }
            }
        }
        Ok(step)
    }
}

impl Saga {
    /// The kind as given, or else the name in snake case.
    pub fn kind(&self) -> String {
        let mut snake = String::new();
        for char in self.name.to_string().chars() {
            snake.extend((char.is_uppercase() && !snake.is_empty()).then_some('_'));
            snake.extend(char.to_lowercase());
        }
        self.kind.as_ref().map_or(snake, LitStr::value)
    }
}
