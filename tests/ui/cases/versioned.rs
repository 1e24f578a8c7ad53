use locking::Versioned;

#[derive(Versioned)]
struct NoTable {
    id: i64,
    version: i64,
}

#[derive(Versioned)]
#[versioned(table = "shop.")]
struct BadTable {
    id: i64,
    version: i64,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct Tuple(i64, i64);

#[derive(Versioned)]
#[versioned(table = "t")]
struct NoVersion {
    id: i64,
}

#[derive(Versioned)]
#[versioned(table = "t", id = "sku")]
struct IdOnTheStruct {
    sku: i64,
    version: i64,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct TwoVersions {
    id: i64,
    #[versioned(version)]
    major: i64,
    #[versioned(version)]
    minor: i64,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct ReadonlyVersion {
    id: i64,
    #[versioned(readonly)]
    version: i64,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct TextVersion {
    id: i64,
    version: String,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct Misspelt {
    #[versioned(read_only)]
    id: i64,
    version: i64,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct SkippedId {
    #[versioned(id)]
    #[sqlx(skip)]
    sku: i64,
    version: i64,
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct Flattened {
    id: i64,
    version: i64,
    #[sqlx(flatten)]
    rest: (i64, i64),
}

#[derive(Versioned)]
#[versioned(table = "t")]
struct MayLackAColumn {
    id: i64,
    version: i64,
    #[sqlx(default)]
    note: String,
}

#[derive(Versioned)]
#[versioned(table = "t", insert_only)]
struct InsertOnlyWithAVersion {
    id: i64,
    #[versioned(version)]
    revision: i64,
}

#[derive(sqlx::FromRow, Versioned)]
#[versioned(table = "t", insert_only)]
struct Order {
    id: i64,
}

fn save_an_order(tx: &mut locking::Attempt<sqlx::Postgres>, order: &mut Order) {
    let _ = tx.save(order);
}

fn main() {}
