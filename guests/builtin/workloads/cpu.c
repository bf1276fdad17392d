/* The CPU workload: calls, branches, short strings and linked records, in the manner of Dhrystone.
 *
 * A round moves money between accounts, names the payment and files it in a table. The books must
 * balance at the end of each stage. */
#include "workload.h"

/* Calls are part of the mix, so the compiler must keep them. */
#define CALLED static __attribute__((noinline))

enum { ACCOUNTS = 8, NAME_BYTES = 24, OPENING_BALANCE = 100000, TABLE_SIDE = 8 };

enum kind { KIND_CURRENT, KIND_SAVINGS, KIND_LOAN, KIND_TRUST, KIND_COUNT };

struct account {
    struct account *next;
    enum kind kind;
    int32_t balance;
    uint32_t payments;
    char name[NAME_BYTES];
};

struct books {
    struct account accounts[ACCOUNTS];
    struct account last_payer;
    uint32_t table[TABLE_SIDE][TABLE_SIDE];
    int64_t fees;
};

static const char *const names[ACCOUNTS] = {
    "ACCOUNT OF ARIEL",  "ACCOUNT OF BIANCA", "ACCOUNT OF CASSIO",  "ACCOUNT OF DUNCAN",
    "ACCOUNT OF EDMUND", "ACCOUNT OF FESTE",  "ACCOUNT OF GONZALO", "ACCOUNT OF HELENA",
};

CALLED void copy_string(char *to, const char *from)
{
    while ((*to++ = *from++)) {
    }
}

CALLED int compare_strings(const char *left, const char *right)
{
    while (*left && *left == *right)
        left++, right++;
    return *left - *right;
}

CALLED struct account *follow(struct account *account, uint32_t links)
{
    while (links--)
        account = account->next;
    return account;
}

CALLED int32_t fee_for(enum kind kind, int32_t amount)
{
    switch (kind) {
    case KIND_CURRENT:
        return 0;
    case KIND_SAVINGS:
        return amount > 500 ? 2 : 1;
    case KIND_LOAN:
        return amount * 3 / 100;
    default:
        return amount % 7;
    }
}

CALLED enum kind next_kind(const struct account *account)
{
    if (account->balance < OPENING_BALANCE / 2)
        return KIND_LOAN;
    return account->payments % 4 ? account->kind : (account->kind + 1) % KIND_COUNT;
}

CALLED void pay(struct books *books, struct account *payer, struct account *payee, int32_t amount)
{
    if (payer->balance < 2 * amount) {
        /* Refunding the fees keeps the money moving in a job of any length. */
        payer->balance += books->fees;
        books->fees = 0;
        amount = 0;
    }
    int32_t fee = fee_for(payer->kind, amount);
    payer->balance -= amount + fee;
    payee->balance += amount;
    books->fees += fee;
    payer->payments++;
    payer->kind = next_kind(payer);
    books->last_payer = *payer;
}

CALLED uint32_t file_payment(struct books *books, uint32_t row, uint32_t column, uint32_t amount)
{
    books->table[row][column] += amount;
    return books->table[column][row] / (row + column + 1);
}

static void open_books(struct books *books)
{
    for (int i = 0; i < ACCOUNTS; i++) {
        struct account *account = &books->accounts[i];
        *account = (struct account){
            .next = &books->accounts[(i + 3) % ACCOUNTS],
            .kind = i % KIND_COUNT,
            .balance = OPENING_BALANCE,
        };
        copy_string(account->name, names[i]);
        for (int column = 0; column < TABLE_SIDE; column++)
            books->table[i][column] = column;
    }
    books->fees = 0;
}

const char *workload_cpu(struct run *run, uint64_t first, uint64_t end)
{
    struct books books;
    open_books(&books);
    struct account *payer = books.accounts;

    for (uint64_t round = first; round < end; round++) {
        uint64_t random = next_random(&run->random);
        int32_t amount = (random >> 32) % 1000;
        struct account *payee = follow(payer, 1 + round % 3);
        pay(&books, payer, payee, amount);

        char name[NAME_BYTES];
        copy_string(name, books.last_payer.name);
        if (compare_strings(name, names[payer - books.accounts]) != 0)
            return "a name changed when it was copied";
        int order = compare_strings(name, payee->name);
        if (order == 0)
            return "two accounts have one name";

        uint32_t share = file_payment(&books, payer - books.accounts, random % TABLE_SIDE, amount);
        add_to_checksum(run, (uint64_t)books.last_payer.balance + share + order);
        payer = payee;
    }

    int64_t total = books.fees;
    for (int i = 0; i < ACCOUNTS; i++)
        total += books.accounts[i].balance;
    return total == ACCOUNTS * OPENING_BALANCE ? NULL : "the books do not balance";
}
