%% This module is the exchange type x-delayed-message. It routes a message that asks for a delay to one of the
%% shim's queues, and any other message as the type in x-delayed-type would.
-module(xdelay_shim_exchange).
-behaviour(rabbit_exchange_type).
-export([description/0, serialise_events/0, route/3, validate/1, validate_binding/2, create/2, delete/2,
         policy_changed/2, add_binding/3, remove_bindings/3, assert_args_equivalence/2, info/1, info/2]).
-export([is_delayed/1, default_delay/1, lacks_type/1, is_request/2]).

-record(exchange, {name, type, durable, auto_delete, internal, arguments, scratches, policy, operator_policy,
                   decorators, options}).
-record(binding, {source, key, destination, args}).

-spec description() -> [{atom(), binary()}].
description() ->
    [{name, <<"x-delayed-message">>}, {description, <<"Delays messages, which xdelay keeps until they are due">>}].

-spec serialise_events() -> false.
serialise_events() ->
    false.

-spec route(#exchange{}, mc:state(), map()) -> list().
route(#exchange{name = Name} = X, Message, Options) ->
    Headers = mc:routing_headers(Message, [x_headers]),
    IsRequest = maps:fold(fun(Key, Value, Found) -> Found orelse is_request(Key, Value) end, false, Headers),
    %% During a change-over, the old plugin's process routes messages that have had their delay.
    Default = default_delay(X),
    HasDefault = Default =/= none andalso not has_had_its_delay(X, Message),
    case (IsRequest orelse HasDefault) andalso whereis(rabbit_delayed_message) =/= self() of
        true -> [destination(Name, Default, IsRequest, Message, Headers)];
        false -> route_now(X, Message, Options)
    end.

%% A release reaches an internal exchange through another of the sidecar's own.
has_had_its_delay(#exchange{name = {resource, _, _, Name}, internal = IsInternal}, Message) ->
    case {xdelay_shim_channel:publish_kind(), mc:exchange(Message)} of
        {release, <<"x-delayed.into.", _/binary>>} -> IsInternal;
        {release, Target} -> Target =:= Name;
        {Kind, _} -> Kind =:= dry_run
    end.

%% Routes by the exchange's bindings, whatever the headers ask for.
route_now(#exchange{name = Name} = X, Message, Options) ->
    case routing_module(X) of
        rabbit_exchange_type_topic -> xdelay_shim_topics:route(Name, mc:routing_keys(Message));
        Module -> Module:route(X, Message, Options)
    end.

%% Returns true if the sidecar has to see a message with this header. The sidecar decides what the header
%% means, and it releases no message for which this is true.
-spec is_request(term(), term()) -> boolean().
is_request(<<X, $-, _/binary>> = Key, Value) when X bor 32 =:= $x, Value =/= undefined, Value =/= null ->
    case lower_case(Key) of
        <<"x-delay">> -> not means_now(Value);
        <<"x-delay-", _/binary>> -> true;
        <<"x-opt-delivery-time">> -> true;
        _ -> false
    end;
is_request(_, _) ->
    false.

lower_case(Key) ->
    << <<(if C >= $A, C =< $Z -> C + 32; true -> C end)>> || <<C>> <= Key >>.

means_now(<<"0">>) -> true;
means_now(<<$-, Digit, _/binary>>) -> Digit >= $0 andalso Digit =< $9;
means_now(Delay) -> is_number(Delay) andalso Delay =< 0.

%% A delivery names only the exchange that was published or dead-lettered to. If that is this exchange, the
%% vhost's queue will do. Otherwise the name of the queue has to tell the sidecar the exchange. The sidecar trusts
%% a channel's note only in a queue for direct publishes, so a note that no channel wrote must not go there.
destination({resource, VHost, _, Exchange} = Name, Default, IsRequest, Message, Headers) ->
    IsChannel = xdelay_shim_channel:is_channel(),
    IsDirect = mc:exchange(Message) =:= Exchange,
    HasNote = IsChannel andalso IsDirect andalso IsRequest,
    IsTrusted = HasNote orelse (IsDirect andalso not is_map_key(<<"x-delayed-published">>, Headers)),
    Target = if
        Default =/= none, IsTrusted -> {<<"direct">>, Exchange, Default};
        Default =/= none -> {<<"routed">>, Exchange, Default};
        IsTrusted -> any;
        true -> Exchange
    end,
    IsChannel andalso IsDirect andalso xdelay_shim_poll:is_full(Name) andalso
        not lists:member(<<"x-delay-cancel">>, [lower_case(Key) || {Key, Value} <- maps:to_list(Headers),
                                                                    is_request(Key, Value)]) andalso
        rabbit_misc:protocol_error(precondition_failed, "the exchange has reached its quota, the max_bytes of its "
                                   "xdelay policy: send again when messages have been released, or raise it", []),
    case not IsChannel andalso xdelay_shim_dead_letters:is_unconfirmed(Message) of
        true ->
            xdelay_shim_dead_letters:send(VHost, Target, xdelay_shim_notes:on_dead_letter(Message)),
            %% No queue has this name. With no destination, the broker would try the alternate exchange.
            {resource, VHost, queue, <<>>};
        false ->
            queue(VHost, Target, IsChannel, HasNote, Message, Headers)
    end.

queue(VHost, Target, IsChannel, HasNote, Message, Headers) ->
    {Queue, Exists} = xdelay_shim_queues:ensure(VHost, Target),
    %% The broker would confirm a message for a missing queue, so a publisher gets an error. A queue that is
    %% dead-lettering would crash on one.
    not Exists andalso (IsChannel orelse mc:death_queue_names(Message) =:= []) andalso
        rabbit_misc:protocol_error(internal_error, "cannot declare ~ts", [rabbit_misc:rs(Queue)]),
    case HasNote of
        true -> Queue;
        false -> xdelay_shim_notes:on_route(Queue, Message, Headers)
    end.

-spec is_delayed(rabbit_exchange:name()) -> boolean().
is_delayed(Name) ->
    case rabbit_exchange:lookup(Name) of
        {ok, #exchange{type = Type}} -> Type =:= 'x-delayed-message';
        _ -> false
    end.

%% Returns the exchange's x-delayed-default as text, or `none`. The sidecar reads the text.
-spec default_delay(#exchange{}) -> binary() | none.
default_delay(#exchange{arguments = Arguments}) ->
    case rabbit_misc:table_lookup(Arguments, <<"x-delayed-default">>) of
        {_, Text} when is_binary(Text) -> Text;
        {_, Number} when is_number(Number), Number > 0 -> integer_to_binary(ceil(Number));
        _ -> none
    end.

%% Returns true for an ordinary exchange with x-delayed-type, such as the gateway declares on a broker with no shim.
-spec lacks_type(rabbit_exchange:name()) -> boolean().
lacks_type(Name) ->
    case rabbit_exchange:lookup(Name) of
        {ok, #exchange{type = Type, arguments = Arguments}} ->
            Type =/= 'x-delayed-message' andalso lists:keymember(<<"x-delayed-type">>, 1, Arguments);
        _ -> false
    end.

-spec validate(#exchange{}) -> ok.
validate(#exchange{name = {resource, _, _, Name}, arguments = Arguments} = X) ->
    hd(binary:split(Name, <<".">>)) =:= <<"x-delayed">> andalso
        refuse("xdelay uses the name 'x-delayed', and those that start with 'x-delayed.', for itself"),
    case rabbit_misc:table_lookup(Arguments, <<"x-delayed-type">>) of
        {_, <<"x-delayed-message">>} -> refuse("'x-delayed-message' can't be used for 'x-delayed-type'");
        {_, Type} when is_binary(Type) -> rabbit_exchange:check_type(Type);
        _ -> refuse("'x-delayed-type' must be an existing exchange type")
    end,
    is_duration(rabbit_misc:table_lookup(Arguments, <<"x-delayed-default">>)) orelse
        refuse("'x-delayed-default' must be milliseconds, or a duration such as 30s, 1h 30m or 2d"),
    (routing_module(X)):validate(X).

%% This check only tells the declarer of a mistake early. It passes no text that the sidecar would refuse.
is_duration({_, Text}) when is_binary(Text), byte_size(Text) =< 64 ->
    Unit = fun(Names) -> ["(\\d{1,6} *(", Names, ") *)?"] end,
    Units = lists:map(Unit, ["w|weeks?", "d|days?", "h|hrs?|hours?", "(?-i:m)|mins?|minutes?", "s|secs?|seconds?",
                             "ms|msecs?|milliseconds?"]),
    Pattern = ["^ *(\\d{1,12}|\\d{1,6}\\.\\d{1,3} *(h|(?-i:m)|s)|PT(?=\\d)(\\d{1,6}H)?(\\d{1,6}M)?(\\d{1,6}S)?|(?=\\d)",
               Units, ") *$"],
    re:run(Text, Pattern, [caseless]) =/= nomatch;
is_duration({_, Value}) ->
    Value =:= undefined orelse (is_number(Value) andalso Value >= 0);
is_duration(undefined) ->
    true.

-spec refuse(string()) -> no_return().
refuse(Cause) ->
    rabbit_misc:protocol_error(precondition_failed, "Invalid argument, ~ts", [Cause]).

%% The vhost's queue is declared early, so that the sidecar serves the vhost before the first publish.
-spec create(term(), #exchange{}) -> ok.
create(Serial, #exchange{name = {resource, VHost, _, Exchange}} = X) ->
    Targets = [any | [{<<"direct">>, Exchange, Default} || Default <- [default_delay(X)], Default =/= none]],
    [xdelay_shim_queues:ensure(VHost, Target) || rabbit:is_serving(), xdelay_shim:has_type(), Target <- Targets],
    (routing_module(X)):create(Serial, X).

-spec delete(term(), #exchange{}) -> ok.
delete(Serial, X) ->
    with_topics(X, fun xdelay_shim_topics:refresh_later/1),
    (routing_module(X)):delete(Serial, X).

-spec add_binding(term(), #exchange{}, #binding{}) -> ok.
add_binding(Serial, X, #binding{key = Key} = Binding) ->
    with_topics(X, fun(Name) -> xdelay_shim_topics:add(Name, Key) end),
    (routing_module(X)):add_binding(Serial, X, Binding).

-spec remove_bindings(term(), #exchange{}, [#binding{}]) -> ok.
remove_bindings(Serial, X, Bindings) ->
    with_topics(X, fun xdelay_shim_topics:refresh_later/1),
    (routing_module(X)):remove_bindings(Serial, X, Bindings).

-spec validate_binding(#exchange{}, #binding{}) -> ok | {error, term()}.
validate_binding(X, Binding) ->
    (routing_module(X)):validate_binding(X, Binding).

-spec policy_changed(#exchange{}, #exchange{}) -> ok.
policy_changed(Before, After) ->
    (routing_module(Before)):policy_changed(Before, After).

-spec assert_args_equivalence(#exchange{}, list()) -> ok.
assert_args_equivalence(X, Arguments) ->
    (routing_module(X)):assert_args_equivalence(X, Arguments).

-spec info(#exchange{}) -> [{messages_delayed, non_neg_integer()}].
info(X) ->
    info(X, [messages_delayed]).

-spec info(#exchange{}, [atom()]) -> [{messages_delayed, non_neg_integer()}].
info(#exchange{name = Name}, Items) ->
    [{messages_delayed, xdelay_shim_poll:count(Name)} || lists:member(messages_delayed, Items), xdelay_shim:has_type()].

with_topics(#exchange{name = Name} = X, Fun) ->
    routing_module(X) =:= rabbit_exchange_type_topic andalso Fun(Name).

%% The routing type may belong to a plugin that has been disabled since the exchange was declared.
routing_module(#exchange{arguments = Arguments}) ->
    {_, Type} = rabbit_misc:table_lookup(Arguments, <<"x-delayed-type">>),
    case rabbit_registry:lookup_module(exchange, binary_to_atom(Type)) of
        {ok, Module} -> Module;
        {error, not_found} -> rabbit_exchange_type_invalid
    end.
