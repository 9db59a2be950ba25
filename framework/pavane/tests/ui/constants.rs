include!("events.in");

impl std::fmt::Display for Declined {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("declined")
    }
}

impl std::error::Error for Declined {}

saga! { RejectsWithAnError { Charge: Order => Paid | Declined; } }
saga! { Stock { Reserve: Placed => Reserved | NoStock; } }
saga! { ChildPastThePivot { Charge: Order => Paid, pivot; Reserve: Paid => Placed, child = Stock; } }
saga! { ChildWithAPivot { Place: Order => Placed, child = ChildPastThePivot; } }

#[derive(Event, Serialize, Deserialize)]
#[event("asked")]
pub struct Asked {
    #[event(searchable)]
    name: String,
}

saga! { SearchableRequest { Place: Asked => Placed; } }
